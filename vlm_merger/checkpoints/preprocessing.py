"""A model's tokenizer and picture settings, to and from the files of a Hugging Face processor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast, Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

from vlm_merger.data import chat
from vlm_merger.data.encoding import Encoder
from vlm_merger.data.sample import Kind
from vlm_merger.files import read_json, write_json
from vlm_merger.model.elastic import require_size
from vlm_merger.model.sizing import FRAMES_PER_PATCH, Resolution

FILES = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}


@dataclass(frozen=True)
class Pixels:
    resolution: Resolution = Resolution()  # noqa: RUF009 (frozen)
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)


def read_pixels(folder: Path, block: int) -> Pixels:
    """What a folder's processor files do not say is Qwen3-VL's. `block` is a block's side in pixels."""
    joint = read_json(folder / "processor_config.json") if (folder / "processor_config.json").exists() else {}
    images, videos = (
        joint.get(part) or (read_json(folder / name) if (folder / name).exists() else {})
        for part, name in FILES.items()
    )
    image_size, video_size = images.get("size") or {}, videos.get("size") or {}
    stated = {
        "min_pixels": images.get("min_pixels") or image_size.get("shortest_edge"),
        "max_pixels": images.get("max_pixels") or image_size.get("longest_edge"),
        "shrink": images.get("shrink"),
        "min_video_pixels": video_size.get("shortest_edge"),
        "max_video_pixels": video_size.get("longest_edge"),
        **{key: videos.get(key) for key in ("fps", "min_frames", "max_frames", "max_frame_pixels")},
    }
    if videos.get("cap_pixels_per_frame") and not videos.get("max_frame_pixels") and videos.get("max_video_tokens"):
        stated["max_frame_pixels"] = videos["max_video_tokens"] * block**2
    resolution = Resolution(**{key: value for key, value in stated.items() if value})
    return Pixels(resolution, tuple(images.get("image_mean", Pixels.mean)), tuple(images.get("image_std", Pixels.std)))


def load_tokenizer(folder: Path) -> Any:
    """With the chat's control tokens added, where it lacks them."""
    if not (folder / "tokenizer.json").exists():
        raise ValueError(f"{folder} has no tokenizer.json.")
    # The file as it stands. AutoTokenizer would rebuild it from its class's rules, which SmolLM2's does not follow.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.init_kwargs.pop("auto_map", None)  # it would be saved again, without the code that it names
    tokenizer.add_tokens(
        [AddedToken(t, special=True, normalized=False) for t in chat.CONTROL_TOKENS], special_tokens=True
    )
    pieces = [chat.TURN_START, "user\nOne, two", chat.TURN_END]
    apart = [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
    if apart != tokenizer.encode("".join(pieces), add_special_tokens=False):
        raise ValueError(f"The tokenizer of {folder} puts a space before text. Only byte-level ones are supported.")
    tokenizer.eos_token = chat.TURN_END
    tokenizer.pad_token = tokenizer.pad_token or chat.TURN_END
    tokenizer.padding_side = "left"  # batched generation needs it
    tokenizer.chat_template = chat.TEMPLATE
    return tokenizer


@dataclass(frozen=True)
class Preprocessing:
    tokenizer: Any
    pixels: Pixels
    patch: int
    size: int
    elastic_sizes: Sequence[int] = ()
    video_size: int | None = None  # where it is not `size`

    @property
    def sizes(self) -> Sequence[int]:
        return self.elastic_sizes or [self.size]

    def size_of(self, kind: Kind) -> int:
        return self.video_size if kind == "video" and self.video_size else self.size

    def sized(self, size: int | None = None, video_size: int | None = None) -> "Preprocessing":
        for wanted in (size, video_size):
            require_size(self.size if wanted is None else wanted, self.sizes)
        return replace(self, size=size or self.size, video_size=video_size)

    def at(self, **changes: Any) -> "Preprocessing":
        """With some fields of the resolution changed."""
        return replace(self, pixels=replace(self.pixels, resolution=replace(self.pixels.resolution, **changes)))

    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self.pixels.resolution, self.patch, self.size, self.video_size)

    def save(self, folder: Path, remote_code: bool) -> None:
        resolution = self.pixels.resolution
        shared: dict[str, Any] = {"image_mean": list(self.pixels.mean), "image_std": list(self.pixels.std)}
        shared |= {"patch_size": self.patch, "merge_size": self.size, "temporal_patch_size": FRAMES_PER_PATCH}
        if resolution.shrink != 1:
            shared["shrink"] = resolution.shrink
        if self.elastic_sizes:
            shared["merge_sizes"] = list(self.elastic_sizes)
        least = min(resolution.min_pixels, resolution.max_pixels)
        images = Qwen2VLImageProcessor(size={"shortest_edge": least, "longest_edge": resolution.max_pixels}, **shared)
        videos = Qwen3VLVideoProcessor(
            size={"shortest_edge": resolution.min_video_pixels, "longest_edge": resolution.max_video_pixels},
            cap_pixels_per_frame=True,
            max_video_tokens=max(1, resolution.max_frame_pixels // resolution.coarse(self.patch * self.size) ** 2),
            **{key: getattr(resolution, key) for key in ("fps", "min_frames", "max_frames", "max_frame_pixels")},
            **shared,
        )
        Qwen3VLProcessor(images, self.tokenizer, videos, chat_template=chat.TEMPLATE).save_pretrained(folder)
        joint = read_json(folder / "processor_config.json")
        for part, name in FILES.items():  # vLLM reads these
            write_json(folder / name, joint[part])
        if remote_code:
            joint["auto_map"] = {"AutoProcessor": "processing.MergerVLProcessor"}
            write_json(folder / "processor_config.json", joint)
