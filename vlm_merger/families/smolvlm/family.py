"""SmolVLM: a SigLIP tower on tiles, one connector and a Llama."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from vlm_merger.data.encoding import Grid
from vlm_merger.data.sample import Media
from vlm_merger.families.family import Family
from vlm_merger.families.preprocessing import Pixels
from vlm_merger.families.shapes import Shapes, TextShapes, VisionShapes
from vlm_merger.families.smolvlm.encoder import FORMAT, TiledView, tiled_view
from vlm_merger.families.smolvlm.preprocessing import USUAL_TILES, SmolPreprocessing, read_pixels, read_tiling
from vlm_merger.families.tiny import TEXT, train_tokenizer, write_weights
from vlm_merger.model.blocks import tiles_in_blocks
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import Resolution
from vlm_merger.model.smolvlm_connector import build_connector, connector_of, is_linear, tile_tokens
from vlm_merger.model.smolvlm_processing import IMAGE, MergerSmolProcessor, Tiling
from vlm_merger.model.vlm import VLM, MergerConfig

PROMPT_WORDS = "User: Assistant: System:\n\nYou are provided the following series of frames from a video. Frame"
TINY_VISION = {
    "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2,
    "image_size": 64, "patch_size": 8,
}  # fmt: skip


@dataclass(frozen=True)
class SmolShapes(Shapes):
    tiling: Tiling = Tiling()  # noqa: RUF009 (frozen)

    frames_per_patch = 1
    rotary_vit = False
    tiled = True

    def view(self, media: Media, resolution: Resolution) -> TiledView:
        return tiled_view(media, resolution, self.tiling, self.vision.spatial_merge_size)

    def patches_per_token(self, resolution: Resolution) -> float:
        """More than a block has, where the blocks do not fill a tile."""
        size = self.vision.spatial_merge_size
        side = self.tiling.shrunk(size, resolution.shrink) // self.tiling.patch
        return (side / math.isqrt(self.tiling.tokens(size, resolution.shrink))) ** 2

    @cached_property
    def merger_parameters(self) -> int:
        vision = self.vision
        with torch.device("meta"):
            merger = build_connector(self.merger, vision.hidden_size, vision.spatial_merge_size, vision.out_hidden_size)
        return sum(parameter.numel() for parameter in merger.parameters())


class SmolFamily(Family):
    chat = FORMAT
    processor_class = MergerSmolProcessor
    tower_prefix = "model.vision_model."
    merger_prefixes = ("model.connector.",)
    vllm_takes_video = False
    needs_grid = False
    lora_targets = r".*text_model\.layers\.\d+\.(self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj)"

    def tidy_config(self, content: dict[str, Any]) -> dict[str, Any]:
        kind = content["text_config"].get("model_type", "llama")
        if kind != "llama":
            raise UserError(f"This {self.title} has a {kind} language model, and only those with a Llama work.")
        return content

    def tiling(self, folder: Path, config: MergerConfig) -> Tiling:
        return read_tiling(folder, config.vision_config.image_size, config.vision_config.patch_size)

    def pixels(self, folder: Path, config: MergerConfig) -> Pixels:
        return read_pixels(folder, self.tiling(folder, config))

    def preprocessing_with(
        self, tokenizer: PreTrainedTokenizerFast, folder: Path, config: MergerConfig, pixels: Pixels
    ) -> SmolPreprocessing:
        tiling = self.tiling(folder, config)
        return SmolPreprocessing(
            tokenizer, pixels, tiling.patch, config.block_size, config.spec.elastic_sizes,
            tiling=tiling, stock_video="stock_video" in self.traits,
        )  # fmt: skip

    def is_stock(self, config: MergerConfig) -> bool:
        vision = config.vision_config
        return is_linear(config.spec) and not vision.image_size // vision.patch_size % config.block_size

    def write_random(self, out: Path, texts: Sequence[str] = ()) -> None:
        tokenizer = train_tokenizer([*texts, PROMPT_WORDS], FORMAT, "<|im_start|>")
        config = self.stock_class.config_class(
            vision_config=dict(TINY_VISION),
            text_config=TEXT | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0},
            image_token_id=tokenizer.convert_tokens_to_ids(IMAGE),
            scale_factor=4,
        )
        write_weights(self.stock_class, config, out, torch.float32)
        tiling = Tiling(TINY_VISION["image_size"], TINY_VISION["patch_size"], usual_edge=2 * TINY_VISION["image_size"])
        area = tiling.usual_edge**2
        pixels = Pixels(Resolution(min_pixels=area, max_pixels=area, fps=1, min_frames=1, max_frames=8))
        stock_video = "stock_video" in self.traits
        preprocessing = SmolPreprocessing(tokenizer, pixels, tiling.patch, 4, tiling=tiling, stock_video=stock_video)
        preprocessing.save(out, remote_code=False)

    def new_mergers(self, config: MergerConfig) -> dict[str, nn.Module]:
        return {"model.connector": connector_of(config.spec, config)}

    def tower_blocks(self, vlm: VLM) -> Sequence[nn.Module]:
        return vlm.tower.encoder.layers

    def unmerged(self, vlm: VLM, pixels: Tensor, grids: Sequence[Grid], size: int, **hints: Any) -> list[Tensor]:
        """Tile by tile and row by row, so that the feature cache has the entries that generation looks for."""
        return super().unmerged(vlm, pixels, [(1, h, w) for t, h, w in grids for _ in range(t)], size=1)

    def in_blocks(self, x: Tensor, grids: Sequence[Grid], size: int) -> tuple[Tensor, Sequence[Grid]]:
        x, side = tiles_in_blocks(x.unflatten(0, (-1, *grids[0][1:])), size)
        return x, [(tiles, side, side) for tiles, _, _ in grids]

    def patch_order(self, size: int) -> int:
        return 1

    def merged(
        self, mergers: Sequence[nn.Module], features: list[Tensor], grids: Sequence[Grid], size: int
    ) -> list[Tensor]:
        (connector,) = mergers
        _, rows, columns = grids[0]
        return [tile_tokens(connector, features[0].unflatten(0, (-1, rows * columns)), size).flatten(0, 1)]

    def lm_inputs(
        self, input_ids: Tensor, positions: Tensor, visual: Tensor, deepstack: list[Tensor]
    ) -> dict[str, Any]:
        return {"position_ids": positions[0]}

    def shapes(self, config: MergerConfig, folder: Path | None = None) -> SmolShapes:
        vision, text = config.vision_config, config.text_config
        tower = VisionShapes(
            depth=vision.num_hidden_layers,
            hidden_size=vision.hidden_size,
            intermediate_size=vision.intermediate_size,
            num_heads=vision.num_attention_heads,
            patch_size=vision.patch_size,
            spatial_merge_size=config.block_size,
            out_hidden_size=text.hidden_size,
            num_position_embeddings=(vision.image_size // vision.patch_size) ** 2,
            deepstack_visual_indexes=(),
        )
        usual = Tiling(vision.image_size, vision.patch_size, usual_edge=USUAL_TILES * vision.image_size)
        tiling = self.tiling(folder, config) if folder else usual
        widths = TextShapes(**{key.name: getattr(text, key.name) for key in fields(TextShapes)})
        return SmolShapes(tower, widths, config.spec, stock_size=stock_size(config), tiling=tiling)


def stock_size(config: MergerConfig) -> int:
    """4, but 3 for the 2.2B models, whose tiles have 27 patches a side."""
    side = config.vision_config.image_size // config.vision_config.patch_size
    return next((size for size in (4, 3, 2) if not side % size), 4)


FAMILY = SmolFamily
