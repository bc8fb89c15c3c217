"""What vLLM calls, in each of its processes, through the entry point; and what the families share there."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.utils import cached_file
from vllm import ModelRegistry, envs
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vlm_merger.checkpoints import custom
from vlm_merger.model.errors import UserError
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.modeling import is_installed, model_class
from vlm_merger.model.variants import VARIANTS
from vlm_merger.serving.frames import LOADERS
from vlm_merger.serving.planned import skips_repeats

SERVED = {variant.own_architecture: variant for variant in VARIANTS if variant.in_vllm}


def register() -> None:
    """Stock models are left as they are. An export's own code is not run, so it needs no trust."""
    for name, loader in LOADERS.items():
        VIDEO_LOADER_REGISTRY.register(name)(loader)
    for architecture, variant in SERVED.items():
        if is_installed(variant) and variant.architecture in ModelRegistry.get_supported_archs():
            AutoConfig.register(variant.own_type, model_class(variant).config_class, exist_ok=True)
            ModelRegistry.register_model(architecture, f"{__package__}.{variant.family}:{architecture}")
            MODELS_CONFIG_MAP[architecture] = LikeStock


class LikeStock(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        """vLLM sets up caches and kernels by an architecture's name, and builds the first of those listed."""
        ours = model_config.architecture
        model_config._architecture = stock = SERVED[ours].architecture
        model_config.hf_config.architectures = [ours, stock]
        model_config.model_arch_config = model_config.get_model_arch_config()
        MODELS_CONFIG_MAP.get(stock, VerifyAndUpdateConfig).verify_and_update_model_config(model_config)
        sample_as_trained(model_config)
        refuse_bypasses(model_config)
        if skips_repeats(model_config.hf_config) and SERVED[ours].family == "smolvlm":
            with_own_positions(model_config)


def refuse_bypasses(model_config: Any) -> None:
    """These settings would make tokens without our processor, or choose among them by another rule."""
    media, plans = model_config.get_multimodal_config(), skips_repeats(model_config.hf_config)
    if envs.VLLM_USE_RUST_FRONTEND:
        raise UserError("vLLM's Rust front end cannot run this model's processor. Unset VLLM_USE_RUST_FRONTEND.")
    if plans and media.is_multimodal_pruning_enabled():
        raise UserError("This model skips repeats, and cannot be pruned as well. Leave out --video-pruning-rate.")
    if plans and media.enable_mm_embeds:
        raise UserError("This model skips repeats, for which it needs the pixels. Leave out --enable-mm-embeds.")


def with_own_positions(model_config: Any) -> None:
    """A plan leaves gaps in the positions, and vLLM asks only a model with M-RoPE for them.

    So the outer config claims three axes. The LM reads its own config, and is given the first axis.
    """
    model_config.hf_config.mrope_section = [1, 1, 1]


def sample_as_trained(model_config: Any) -> None:
    """vLLM would read other frames than training did. `--media-io-kwargs` and a request can still change these."""
    parts = get_hf_file_to_dict("processor_config.json", model_config.model, model_config.revision)
    smol = parts["image_processor"].get("video_sampling")
    settings = smol or parts["video_processor"]
    trained = {key: settings[key] for key in ("fps", "min_frames", "max_frames")}
    # Without num_frames, vLLM would cut a video that is sent as a list of frames to its first 32.
    trained |= {"video_backend": "vlm_merger_smolvlm" if smol else "vlm_merger_qwen", "num_frames": -1}
    given = model_config.get_multimodal_config().media_io_kwargs
    given["video"] = trained | given.get("video", {})


def merger_spec(vllm_config: Any) -> MergerSpec:
    """Loads the compressor that the export carries, if it is not one of ours."""
    if vllm_config.compilation_config.cudagraph_mm_encoder:
        raise UserError("cudagraph_mm_encoder would leave out this model's mergers. Turn it off.")
    model = vllm_config.model_config
    spec = MergerSpec(**model.hf_config.merger)  # the config's class may be an older export's own
    if custom.is_custom(spec.kind):
        folder = Path(cached_file(model.model, custom.FILE_NAME, revision=model.revision)).parent
        custom.register_carried(spec.kind, folder, model.trust_remote_code)
    return spec


def served_class(architecture: str, mixin: type) -> type:
    """Made on demand, since vLLM's class for a family depends on the device, and may not import on another."""
    if architecture not in SERVED:
        raise AttributeError(architecture)
    stock = ModelRegistry.models[SERVED[architecture].architecture].load_model_cls()
    return type(architecture, (mixin, stock), {"__module__": mixin.__module__, "variant": SERVED[architecture]})
