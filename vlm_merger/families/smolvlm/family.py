"""SmolVLM: a SigLIP tower on tiles, one connector and a Llama."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vlm_merger.data.encoding import Grid
from vlm_merger.families.family import Family, Part
from vlm_merger.families.preprocessing import Pixels, open_tokenizer
from vlm_merger.families.shapes import TextShapes, VisionShapes
from vlm_merger.families.smolvlm.encoder import CONTROL_TOKENS, TURN_END
from vlm_merger.families.smolvlm.modeling import MergerSmolVLMForConditionalGeneration, stock
from vlm_merger.families.smolvlm.preprocessing import USUAL_TILES, SmolPreprocessing, read_pixels, read_tiling
from vlm_merger.families.smolvlm.views import SmolShapes
from vlm_merger.families.tiny import TEXT, counting_tokenizer, train_tokenizer, write_weights
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import Resolution
from vlm_merger.model.smolvlm_connector import build_connector, is_linear, tile_tokens, tiles_in_blocks
from vlm_merger.model.smolvlm_processing import GLOBAL, IMAGE, MergerSmolProcessor, Tiling
from vlm_merger.model.vlm import VLM, MergerConfig

PLACES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
TINY_VISION = {
    "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2,
    "image_size": 64, "patch_size": 8,
}  # fmt: skip


@dataclass(frozen=True)
class SmolFamily(Family):
    stock_video: bool  # whether its stock processor takes videos

    processor_class = MergerSmolProcessor
    drops_tokens = True
    lora_targets = r".*text_model\.layers\.\d+\.(self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj)"

    def tidy_config(self, content: dict[str, Any]) -> dict[str, Any]:
        if (kind := content["text_config"].get("model_type", "llama")) != "llama":
            raise UserError(f"This {self.title} has a {kind} language model, and only those with a Llama work.")
        return content

    def tiling(self, folder: Path, config: MergerConfig) -> Tiling:
        return read_tiling(folder, config.vision_config.image_size, config.vision_config.patch_size)

    def pixels(self, folder: Path, config: MergerConfig) -> Pixels:
        return read_pixels(folder, self.tiling(folder, config))

    def preprocessing(self, folder: Path, config: MergerConfig, pixels: Pixels) -> SmolPreprocessing:
        tokenizer, tiling = open_tokenizer(folder, CONTROL_TOKENS, TURN_END), self.tiling(folder, config)
        if (found := tokenizer.convert_tokens_to_ids(IMAGE)) != config.image_token_id:
            raise UserError(f"{folder}: the tokenizer's {IMAGE} is {found}, which is not the config's image_token_id.")
        sizes = tiling.patch, config.block_size, config.spec.elastic_sizes
        return SmolPreprocessing(tokenizer, pixels, *sizes, tiling=tiling, stock_video=self.stock_video)

    def rough_preprocessing(self, folder: Path, config: MergerConfig, pixels: Pixels) -> SmolPreprocessing:
        tokenizer, tiling = (
            counting_tokenizer([GLOBAL, *PLACES, *CONTROL_TOKENS], TURN_END),
            self.tiling(folder, config),
        )
        sizes = tiling.patch, config.block_size, config.spec.elastic_sizes
        return SmolPreprocessing(tokenizer, pixels, *sizes, tiling=tiling, stock_video=self.stock_video)

    def is_stock(self, config: MergerConfig) -> bool:
        vision = config.vision_config
        return is_linear(config.spec) and not vision.image_size // vision.patch_size % config.block_size

    def write_random(self, out: Path, texts: Sequence[str] = ()) -> None:
        words = [
            *texts,
            "User: Assistant: System:\n\nYou are provided the following series of frames from a video. Frame",
        ]
        tokenizer = train_tokenizer(words, ["<|im_start|>", GLOBAL, *PLACES, *CONTROL_TOKENS], TURN_END)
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
        SmolPreprocessing(tokenizer, pixels, tiling.patch, 4, tiling=tiling, stock_video=self.stock_video).save(
            out, False
        )

    def part_of(self, name: str) -> Part:
        if name.startswith("model.vision_model."):
            return "vision"
        return "mergers" if name.startswith("model.connector.") else "llm"

    def new_mergers(self, config: MergerConfig) -> dict[str, nn.Module]:
        widths = config.vision_config.hidden_size, config.block_size, config.text_config.hidden_size
        return {"model.connector": build_connector(config.spec, *widths)}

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


FAMILY = SmolFamily(stock.SmolVLMForConditionalGeneration, MergerSmolVLMForConditionalGeneration, stock_video=True)
