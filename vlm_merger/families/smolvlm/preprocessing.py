"""The files of SmolVLM's processor, and the tensors that it gives."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from vlm_merger.data.encoding import Encoded
from vlm_merger.data.sample import Media
from vlm_merger.families.preprocessing import Pixels, Preprocessing, StockSettings, processor_parts, save_processor
from vlm_merger.families.smolvlm.encoder import FORMAT, SmolEncoder
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import Resolution
from vlm_merger.model.smolvlm import to_tiles
from vlm_merger.model.smolvlm_processing import VIDEO, MergerSmolProcessor, Tiling, pixel_inputs

USUAL_TILES = 4  # along the longer side
IMAGE_BRANCH = re.compile(r"\{%(-?) elif (\S+) == (['\"])image\3 (-?)%\}")


def with_videos(template: str) -> str:
    """The published template passes over videos, so it gains a branch for them."""
    if "video" in template:
        return template
    return IMAGE_BRANCH.sub(rf"{{%\1 elif \2 == 'video' \4%}}{{{{ '{VIDEO}' }}}}\g<0>", template)


def video_sampling(folder: Path) -> dict[str, Any]:
    images, videos = processor_parts(folder)
    return images.get("video_sampling") or videos.get("video_sampling") or {}


def read_tiling(folder: Path, native: int, patch: int) -> Tiling:
    """`native` is the ViT's size. In an export whose pictures are capped, the videos' size keeps the usual edge."""
    images, _ = processor_parts(folder)
    tile = longest_edge(images, "max_image_size", native)
    if tile < native:  # we would resize the positions, and stock not
        raise UserError(
            f"{folder}: the processor's tiles have {tile} pixels, and the ViT's {native}. Use the ViT's size."
        )
    edge = max(longest_edge(images, "size", USUAL_TILES * tile), longest_edge(video_sampling(folder), "video_size", 0))
    return Tiling(tile, patch, images.get("do_image_splitting", True), images.get("resample", Tiling.resample), edge)


def longest_edge(settings: dict[str, Any], key: str, default: int) -> int:
    return settings.get(key, {}).get("longest_edge", default)


def read_pixels(folder: Path, tiling: Tiling) -> Pixels:
    images, videos = processor_parts(folder)
    sampling = video_sampling(folder)
    resolution = Resolution(
        min_pixels=tiling.usual_edge**2,  # every picture is enlarged to it
        max_pixels=longest_edge(images, "size", tiling.usual_edge) ** 2,
        max_frame_pixels=tiling.tile**2,
        fps=sampling.get("fps") or videos.get("fps") or 1.0,
        min_frames=sampling.get("min_frames", 1),
        max_frames=sampling.get("max_frames") or videos.get("num_frames") or Resolution.max_frames,
        shrink=images.get("shrink", 1.0),
        boldness=images.get("boldness", 0),
    )
    return Pixels.of(resolution, images)


@dataclass(frozen=True)
class SmolPreprocessing(Preprocessing):
    tiling: Tiling = Tiling()  # noqa: RUF009 (frozen)
    stock_video: bool = False  # whether the model type's stock processor takes videos

    def __post_init__(self) -> None:
        largest = max(self.sizes)
        side = self.tiling.tile // self.patch
        if largest > side:
            raise UserError(
                f"A block of {largest}×{largest} is larger than this model's tile of {side}×{side} patches."
            )
        if self.elastic_sizes and self.pixels.resolution.shrink != 1:
            raise UserError("An elastic SmolVLM cannot shrink its tiles, as each block size would need another side.")

    @property
    def edge(self) -> int:
        return self.tiling.edge(self.pixels.resolution.min_pixels, self.pixels.resolution.max_pixels)

    @property
    def tile_tokens(self) -> int:
        return self.tiling.tokens(self.size, self.pixels.resolution.shrink)

    def encoder(self) -> SmolEncoder:
        return SmolEncoder(self.tokenizer, self.pixels.resolution, self.tiling, self.size, self.video_size)

    def media_inputs(self, samples: Sequence[Encoded]) -> dict[str, Tensor]:
        def tiles(sample: Encoded) -> Tensor:
            if not sample.grids:
                return torch.empty(0)
            return to_tiles(self.pixels.normalised(torch.cat(sample.patches)), sample.grids[0][1], self.patch)

        sizes = [
            [self.size_of(kind) for kind, grid in zip(sample.kinds, sample.grids, strict=True) for _ in range(grid[0])]
            for sample in samples
        ]
        return pixel_inputs(
            list(map(tiles, samples)), sizes, bool(self.elastic_sizes), [sample.plans for sample in samples]
        )

    def save(self, folder: Path, remote_code: bool) -> None:
        resolution = self.pixels.resolution
        tiling = self.tiling
        usual = {"longest_edge": max(tiling.usual_edge, self.edge)}
        shared: dict[str, Any] = {
            "image_mean": list(self.pixels.mean),
            "image_std": list(self.pixels.std),
            "max_image_size": {"longest_edge": tiling.tile},
            "resample": tiling.resample,
            "video_sampling": {"video_size": usual}
            | {key: getattr(resolution, key) for key in ("fps", "min_frames", "max_frames")},
        }
        images = shared | {"size": {"longest_edge": self.edge}, "do_image_splitting": tiling.split}
        template = self.tokenizer.chat_template or FORMAT.template
        if remote_code:
            template = with_videos(template)
            images |= {"patch_size": self.patch, "shrink": resolution.shrink}
            images |= {"merge_size": self.size, "merge_sizes": list(self.elastic_sizes)}
        if resolution.boldness:
            images["boldness"] = resolution.boldness
        text = {"tokenizer": self.tokenizer, "image_seq_len": self.tile_tokens, "chat_template": template}
        if self.stock_video and not remote_code:
            videos = transformers.SmolVLMVideoProcessor(size=usual, **shared)
            pictures = transformers.SmolVLMImageProcessor(**images)
            processor = transformers.SmolVLMProcessor(pictures, video_processor=videos, **text)
        else:
            processor = transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**images), **text)
        save_processor(processor, folder, MergerSmolProcessor if remote_code else None)

    def stock_settings(self, media: Sequence[Media]) -> StockSettings | None:
        kinds = {item.kind for item in media}
        resolution, size = self.pixels.resolution, {"longest_edge": self.edge}
        pictures = {"image_processor.size": size} if "image" in kinds else {}
        if "video" not in kinds:
            return StockSettings(pictures, {"--mm-processor-kwargs": {"size": size}})
        videos = {"video_processor.fps": resolution.fps, "video_processor.num_frames": resolution.max_frames}
        return StockSettings(pictures | videos) if self.stock_video and resolution.min_frames == 1 else None

    def describe(self) -> str:
        tile = self.tiling.tile
        along = math.ceil(self.edge / tile) if self.tiling.split else 1
        tiles = f"up to {along}×{along} tiles, and one more of the whole" if along > 1 else "one tile"
        return f"A picture becomes {tiles}. A tile of {tile}×{tile} pixels takes {self.tile_tokens} visual tokens."
