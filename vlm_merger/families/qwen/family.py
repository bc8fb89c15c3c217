"""What Qwen's model types share: the ViT, the merger's place, the processor and M-RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vlm_merger.families.family import Family, Part
from vlm_merger.families.preprocessing import Pixels
from vlm_merger.families.qwen import chat, tiny
from vlm_merger.families.qwen.linear_attention import PackedDeltaNet
from vlm_merger.families.qwen.preprocessing import QwenPreprocessing, load_tokenizer, read_pixels
from vlm_merger.families.qwen.shapes import shapes_of
from vlm_merger.families.segments import Segments
from vlm_merger.families.shapes import Shapes
from vlm_merger.families.tiny import counting_tokenizer
from vlm_merger.model.errors import UserError
from vlm_merger.model.merger import build_mergers
from vlm_merger.model.qwen_processing import MergerVLProcessor
from vlm_merger.model.vlm import VLM, MergerConfig

LORA_TARGETS = (
    r".*language_model\.layers\.\d+\."
    r"(self_attn\.[qkvo]_proj|linear_attn\.(in_proj_[a-z]+|out_proj)|mlp\.(shared_expert\.)?(gate|up|down)_proj)"
)


def part_of(name: str) -> Part:
    if not name.startswith("model.visual."):
        return "llm"
    return "mergers" if name.startswith(("model.visual.merger.", "model.visual.deepstack_merger_list.")) else "vision"


def has_qwen_shapes(config: MergerConfig) -> bool:
    """Qwen's own towers, and the paper's norms and projector."""
    spec, vision = config.spec, config.vision_config
    width = vision.hidden_size * (vision.spatial_merge_size**2 if spec.kind == "mlp" else 1)
    towers = getattr(config, "vision_rope", True) and getattr(config, "qk_norm", True)
    return towers and spec.projector_width in (None, width) and not spec.sizes and not spec.stock


def is_stock(config: MergerConfig) -> bool:
    return config.spec.kind == "mlp" and has_qwen_shapes(config)


@dataclass(frozen=True)
class QwenFamily(Family):
    tiny_text: dict[str, Any] = field(default_factory=dict)  # how its tiny model's text config differs from Qwen3-VL's

    processor_class = MergerVLProcessor
    lora_targets = LORA_TARGETS

    @property
    def has_deepstack(self) -> bool:
        return hasattr(self.model_class.body_class.tower_class.config_class, "deepstack_visual_indexes")

    def tidy_config(self, content: dict[str, Any]) -> dict[str, Any]:
        vision = content["vision_config"]
        vision.pop("model_type", None)
        if not self.has_deepstack and "deepstack_visual_indexes" in vision:
            vision["deepstack_visual_indexes"] = []  # the stock model passes over it
        content.setdefault("tie_word_embeddings", content["text_config"].get("tie_word_embeddings", False))
        return content

    def pixels(self, folder: Path, config: MergerConfig) -> Pixels:
        return read_pixels(folder, config.vision_config.patch_size * config.block_size)

    def preprocessing(self, folder: Path, config: MergerConfig, pixels: Pixels) -> QwenPreprocessing:
        tokenizer = load_tokenizer(folder)
        for key, token in chat.TOKEN_KEYS.items():
            if (found := tokenizer.convert_tokens_to_ids(token)) != getattr(config, key):
                raise UserError(f"{folder}: the tokenizer's {token} is {found}, which is not the config's {key}.")
        sizes = config.vision_config.patch_size, config.block_size, config.spec.elastic_sizes
        return QwenPreprocessing(tokenizer, pixels, *sizes, template=tokenizer.chat_template)

    def rough_preprocessing(self, folder: Path, config: MergerConfig, pixels: Pixels) -> QwenPreprocessing:
        sizes = config.vision_config.patch_size, config.block_size, config.spec.elastic_sizes
        return QwenPreprocessing(counting_tokenizer(chat.CONTROL_TOKENS, chat.TURN_END), pixels, *sizes)

    def is_stock(self, config: MergerConfig) -> bool:
        return is_stock(config)

    def write_random(self, out: Path, texts: Sequence[str] = ()) -> None:
        vision = {key: value for key, value in tiny.VISION.items() if self.has_deepstack or "deepstack" not in key}
        tiny.write_random(self.stock_class, out, texts, vision, tiny.TEXT | self.tiny_text)

    def part_of(self, name: str) -> Part:
        return part_of(name)

    def new_mergers(self, config: MergerConfig) -> dict[str, nn.Module]:
        main, *deepstack = build_mergers(config.spec, config.vision_config)
        others = {f"model.visual.deepstack_merger_list.{place}": merger for place, merger in enumerate(deepstack)}
        return {"model.visual.merger": main, **others}

    def tower_blocks(self, vlm: VLM) -> Sequence[nn.Module]:
        return vlm.tower.blocks

    def keep_layers(self, config: MergerConfig, layers: int) -> None:
        super().keep_layers(config, layers)
        text = config.text_config
        if kinds := getattr(text, "layer_types", None):
            if set(kinds[:layers]) == {"linear_attention"}:  # transformers cannot generate without a KV cache
                raise UserError(f"The LM's first {layers} layers have only linear attention. Raise llm_layers.")
            text.layer_types = kinds[:layers]
        if getattr(text, "ple_layer_ids", None):
            text.ple_layer_ids = [number for number in text.ple_layer_ids if number <= layers]

    def router_of(self, layer: nn.Module) -> nn.Module | None:
        return layer.get_submodule("mlp.gate") if hasattr(layer.mlp, "experts") else None

    def expert_weights(self, vlm: VLM) -> list[str]:
        return [name for name, _ in vlm.named_parameters() if ".mlp.experts." in name]

    def take_packs(self, vlm: VLM, attention: str) -> None:
        vlm.tower.config._attn_implementation = attention
        if self.packs:
            super().take_packs(vlm, attention)
            for layer in vlm.lm.layers:
                if hasattr(layer, "linear_attn"):
                    layer.linear_attn = PackedDeltaNet(layer.linear_attn)

    def tower_hints(self, segments: Segments) -> dict[str, Any]:
        """The stock ViT would call attention once a frame. Told of one long frame, it leaves that to us."""
        return {"cu_seqlens": torch.tensor([0, sum(segments.lengths)]), "segments": segments}

    def lm_inputs(
        self, input_ids: Tensor, positions: Tensor, visual: Tensor, deepstack: list[Tensor]
    ) -> dict[str, Any]:
        stacked = {"visual_pos_masks": visual, "deepstack_visual_embeds": deepstack} if self.has_deepstack else {}
        return {"position_ids": positions, **stacked}

    def shapes(self, config: MergerConfig, folder: Path | None = None) -> Shapes:
        return shapes_of(config)


class SparseQwenFamily(QwenFamily):
    """Qwen4's indexer picks keys by their place in the row, and its n-gram embeddings read the ids before a token."""

    packs = False

    def portable(self, content: dict[str, Any]) -> dict[str, Any]:
        text = content["text_config"]  # releases have different names for the indexed layers, and all take this one
        text["layer_types"] = [kind if kind == "linear_attention" else "full_attention" for kind in text["layer_types"]]
        return content

    def learns(self, name: str) -> bool:
        return ".indexer." not in name  # it only ranks

    def lm_inputs(
        self, input_ids: Tensor, positions: Tensor, visual: Tensor, deepstack: list[Tensor]
    ) -> dict[str, Any]:
        return {"position_ids": positions, "ple_input_ids": input_ids}
