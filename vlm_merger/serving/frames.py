"""Which frames of a video vLLM reads. Left to itself it would take other ones than training did."""

from typing import Any

from vllm.multimodal.video import VIDEO_LOADER_REGISTRY, VideoBackend
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vlm_merger.model.smolvlm_processing import chosen_frames

SMOL_LOADER = "vlm_merger_smolvlm"


@VIDEO_LOADER_REGISTRY.register(SMOL_LOADER)
class SmolFrames(VideoBackend):
    @classmethod
    def compute_frames_index_to_sample(cls, source: Any, target: Any, **kwargs: Any) -> list[int]:
        total, bounds = source.total_frames_num, (kwargs["min_frames"], kwargs["max_frames"])
        if source.original_fps <= 0 or target.fps <= 0:
            raise ValueError("This model reads a video by its frame rate. Give fps and max_frames, and not num_frames.")
        return list(chosen_frames(total, source.original_fps, target.fps, *bounds))


def sample_as_trained(model_config: Any) -> None:
    """These are defaults: `--media-io-kwargs` and a request can still change them."""
    parts = get_hf_file_to_dict("processor_config.json", model_config.model, model_config.revision)
    smol = parts["image_processor"].get("video_sampling")
    settings = smol or parts["video_processor"]
    trained = {key: settings[key] for key in ("fps", "min_frames", "max_frames")}
    # Without num_frames, vLLM would cut a video that is sent as a list of frames to its first 32.
    trained |= {"video_backend": SMOL_LOADER if smol else "qwen3_vl", "num_frames": -1}
    given = model_config.get_multimodal_config().media_io_kwargs
    given["video"] = trained | given.get("video", {})
