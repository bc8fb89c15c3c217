"""Qwen as a `Family`. Its variants differ by their traits."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedTokenizerFast
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from vlm_merger.families.family import Family, Segments, Weights
from vlm_merger.families.preprocessing import Pixels
from vlm_merger.families.qwen import authors, chat, tiny
from vlm_merger.families.qwen.linear_attention import PackedDeltaNet
from vlm_merger.families.qwen.preprocessing import QwenPreprocessing, load_tokenizer, read_pixels
from vlm_merger.families.shapes import Layers, Shapes, TextShapes, VisionShapes
from vlm_merger.model.errors import UserError
from vlm_merger.model.merger import build_mergers
from vlm_merger.model.qwen_processing import MergerVLProcessor
from vlm_merger.model.variants import Variant
from vlm_merger.model.vlm import VLM, MergerConfig
from vlm_merger.support.files import read_json

DELTA_CHUNK = 64  # tokens, in transformers' torch form of the delta rule
EXPERTS = ".mlp.experts."  # in the names of their stacked weights


class QwenFamily(Family):
    chat = chat.FORMAT
    processor_class = MergerVLProcessor
    tower_prefix = "model.visual."
    merger_prefixes = "model.visual.merger.", "model.visual.deepstack_merger_list."
    lora_targets = (
        r".*language_model\.layers\.\d+\."
        r"(self_attn\.[qkvo]_proj|linear_attn\.(in_proj_[a-z]+|out_proj)|mlp\.(shared_expert\.)?(gate|up|down)_proj)"
    )

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.has_deepstack = hasattr(self.model_class.body_class.tower_class.config_class, "deepstack_visual_indexes")
        # The indexer picks keys by their place in the row, and n-gram embeddings read the ids before a token.
        self.packs = "indexer" not in self.traits
        if "transposed_experts" in self.traits:  # transformers converts weights only for the types that it knows
            mapping = get_checkpoint_conversion_mapping(variant.name)
            register_checkpoint_conversion_mapping(variant.own_type, mapping, overwrite=True)

    # Loading and saving.

    def tidy_config(self, content: dict[str, Any]) -> dict[str, Any]:
        vision = content["vision_config"]
        if "any_towers" in self.traits:
            content.setdefault("merger", authors.merger_of(vision))
        vision.pop("model_type", None)
        if not self.has_deepstack and "deepstack_visual_indexes" in vision:
            vision["deepstack_visual_indexes"] = []  # the stock model passes over it
        content.setdefault("tie_word_embeddings", content["text_config"].get("tie_word_embeddings", False))
        return content

    def load(self, folder: Path, config: MergerConfig, dtype: torch.dtype | str, **options: Any) -> VLM:
        if authors.KIND_KEY in read_json(folder / "config.json")["vision_config"]:
            options["key_mapping"] = authors.TO_OUR_NAMES
        return super().load(folder, config, dtype, **options)

    def tokenizer(self, folder: Path) -> PreTrainedTokenizerFast:
        return load_tokenizer(folder)

    def pixels(self, folder: Path, config: MergerConfig) -> Pixels:
        return read_pixels(folder, config.vision_config.patch_size * config.block_size)

    def preprocessing_with(
        self, tokenizer: PreTrainedTokenizerFast, folder: Path, config: MergerConfig, pixels: Pixels
    ) -> QwenPreprocessing:
        patch = config.vision_config.patch_size
        return QwenPreprocessing(tokenizer, pixels, patch, config.block_size, config.spec.elastic_sizes)

    def is_stock(self, config: MergerConfig) -> bool:
        return config.spec.concatenates and has_qwen_shapes(config)

    def portable(self, content: dict[str, Any]) -> dict[str, Any]:
        text = content["text_config"]
        if "transposed_experts" in self.traits:
            text["norm_topk_prob"] = True  # transformers always does so, and vLLM must be told
        if "indexer" in self.traits:  # releases have different names for the indexed layers, and all take this one
            kinds = text["layer_types"]
            text["layer_types"] = [kind if kind == "linear_attention" else "full_attention" for kind in kinds]
        return content

    def as_published(self, weights: Weights) -> Weights:
        if "transposed_experts" not in self.traits:
            return weights
        # transformers tells the two layouts apart by their shapes, so a square matrix stays as it is.
        experts = {name: w for name, w in weights.items() if EXPERTS in name and w.shape[1] != w.shape[2]}
        return weights | {name: weight.mT for name, weight in experts.items()}

    def in_authors_layout(self, config: MergerConfig, weights: Weights) -> tuple[dict[str, Any], Weights]:
        if "any_towers" not in self.traits:
            return super().in_authors_layout(config, weights)
        if not (authors.can_hold(config.spec) and has_qwen_shapes(config)):
            raise UserError("The authors' layout holds only Qwen's towers with the paper's mergers and projector.")
        renamed = {authors.their_name(name): tensor for name, tensor in weights.items()}
        return authors.their_config(self.stock_config(config), config.spec), renamed

    def write_random(self, out: Path, texts: Sequence[str] = ()) -> None:
        vision = {key: value for key, value in tiny.VISION.items() if self.has_deepstack or "deepstack" not in key}
        tiny.write_random(self.stock_class, out, texts, vision, tiny.text_config(self.traits))

    # Its parts.

    def new_mergers(self, config: MergerConfig) -> dict[str, nn.Module]:
        main, *deepstack = build_mergers(config.spec, config.vision_config)
        others = {f"model.visual.deepstack_merger_list.{place}": merger for place, merger in enumerate(deepstack)}
        return {"model.visual.merger": main, **others}

    def tower_blocks(self, vlm: VLM) -> Sequence[nn.Module]:
        return vlm.tower.blocks

    def keep_layers(self, config: MergerConfig, layers: int) -> None:
        super().keep_layers(config, layers)
        text = config.text_config
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:layers]
            if set(text.layer_types) == {"linear_attention"}:  # transformers cannot generate without a KV cache
                raise UserError(f"The LM's first {layers} layers have only linear attention. Raise llm_layers.")
        if getattr(text, "ple_layer_ids", None):
            text.ple_layer_ids = [number for number in text.ple_layer_ids if number <= layers]

    def learns(self, name: str) -> bool:
        return ".indexer." not in name  # it only ranks

    def router_of(self, layer: nn.Module) -> nn.Module | None:
        return layer.get_submodule("mlp.gate") if hasattr(layer.mlp, "experts") else None

    def expert_weights(self, vlm: VLM) -> list[str]:
        return [name for name, _ in vlm.named_parameters() if EXPERTS in name]

    # Running it on a pack.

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
        inputs: dict[str, Any] = {"position_ids": positions}
        if "indexer" in self.traits:
            inputs["ple_input_ids"] = input_ids
        elif self.has_deepstack:
            inputs |= {"visual_pos_masks": visual, "deepstack_visual_embeds": deepstack}
        return inputs

    # What it costs.

    def shapes(self, config: MergerConfig, folder: Path | None = None) -> Shapes:
        text = config.text_config
        vision: dict[str, Any] = {key.name: getattr(config.vision_config, key.name, ()) for key in fields(VisionShapes)}
        widths = {key.name: getattr(text, key.name, 0) for key in fields(TextShapes)}
        experts = getattr(text, "num_experts_per_tok", 0)
        if experts:
            shared = getattr(text, "shared_expert_intermediate_size", 0)
            widths["intermediate_size"] = experts * text.moe_intermediate_size + shared
        layers = count_layers(text, experts) if experts or getattr(text, "layer_types", None) else None
        return Shapes(VisionShapes(**vision), TextShapes(**widths), config.spec, layers)


def has_qwen_shapes(config: MergerConfig) -> bool:
    """Qwen's own towers, and the paper's norms and projector."""
    spec = config.spec
    width = config.vision_config.hidden_size
    if spec.concatenates:
        width *= config.block_size**2
    own_towers = config.vision_rope and config.qk_norm
    return own_towers and spec.projector_width in (None, width) and not spec.sizes and not spec.stock


def count_layers(text: PreTrainedConfig, experts: int) -> Layers:
    """Of an LM whose layers may be sparse, linear or both. A token meets `experts` experts in each."""
    with torch.device("meta"):
        layers = AutoModel.from_config(deepcopy(text)).layers
    weights = sum(
        parameter[0].numel() * experts if ".experts." in name else parameter.numel()
        for name, parameter in layers.named_parameters()
        if parameter.ndim > 1 and "ngram_embedding" not in name
    )
    linear = [layer.linear_attn for layer in layers if hasattr(layer, "linear_attn")]
    states = sum(layer.value_dim * layer.head_k_dim for layer in linear)
    ngrams = [layer.ple for layer in layers if getattr(layer, "ple", None)]
    convolved = sum(layer.conv_dim * layer.conv_kernel_size for layer in linear)
    convolved += sum(layer.conv1d.in_channels * layer.short_conv_state_len for layer in ngrams)
    # Each chunk keeps its state, its square matrices, and some ten float32 copies of the keys and values.
    kept = sum(
        layer.num_v_heads * (7 * layer.head_k_dim + 7 * layer.head_v_dim + 6 * DELTA_CHUNK)
        + layer.value_dim * layer.head_k_dim // DELTA_CHUNK
        for layer in linear
    )
    kept += len(layers) * text.hidden_size * (2 * experts + 8 * getattr(text, "hc_count", 0))
    return Layers(
        weights=weights + 3 * states,  # a state is read twice and written once
        attention=len(layers) - len(linear),
        index_width=(getattr(text, "indexer_head_dim", 0) or 0) // (getattr(text, "indexer_compress_ratio", 1) or 1),
        state_bytes=4 * states + 2 * convolved,
        extra_activations=4 * kept // len(layers),
    )


FAMILY = QwenFamily
