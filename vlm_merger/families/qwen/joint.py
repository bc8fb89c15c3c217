"""A Qwen3-VL made of a vision tower and a language model from different sources."""

from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from vlm_merger.families import family_of
from vlm_merger.families.family import Family, Weights
from vlm_merger.families.hub_code import LOAD_OPTIONS
from vlm_merger.families.preprocessing import Pixels, Preprocessing, read_generation
from vlm_merger.families.qwen.encoder import mrope
from vlm_merger.families.qwen.preprocessing import read_pixels
from vlm_merger.model.errors import UserError
from vlm_merger.model.exact_loading import require_exact_weights
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.sizing import FRAMES_PER_PATCH
from vlm_merger.model.vlm import VLM, MergerConfig
from vlm_merger.support.files import read_json

QWEN_VL = ("qwen3_vl", "vlm_merger")
SIGLIP = ("siglip", "siglip_vision_model")
LANGUAGE_MODELS = {"qwen3": "Qwen3ForCausalLM", "llama": "LlamaForCausalLM"}
TEXT_KEYS = [
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "head_dim", "hidden_act", "max_position_embeddings", "rms_norm_eps", "attention_bias", "attention_dropout",
]  # fmt: skip
SIGLIP_NAMES = {
    "layer_norm1": "norm1", "layer_norm2": "norm2", "self_attn.out_proj": "attn.proj",
    "mlp.fc1": "mlp.linear_fc1", "mlp.fc2": "mlp.linear_fc2",
}  # fmt: skip
EMBEDDINGS, HEAD = "model.language_model.embed_tokens.weight", "lm_head.weight"


def require_tower(kind: str, source: object) -> None:
    if kind not in (*QWEN_VL, *SIGLIP):
        raise UserError(
            f"{source} holds a {kind} model. The tower must be Qwen3-VL's, or a SigLIP of fixed resolution, "
            "to take another LM. A model of another family keeps its own: leave out --llm."
        )


def require_language(kind: str, source: object) -> None:
    if kind not in (*QWEN_VL, *LANGUAGE_MODELS):
        raise UserError(f"{source} holds a {kind} model. The LM must be Qwen3's, Qwen3-VL's or a Llama-style one.")


@dataclass(frozen=True)
class Joint:
    """Only `build` reads the weights."""

    vision: Path
    language: Path
    spec: MergerSpec
    size: int
    deepstack: bool = True
    layers: int | None = None  # of the LM, if not all

    @property
    def family(self) -> Family:
        return family_of("qwen3_vl")

    def config(self) -> MergerConfig:
        vision, rope = self.vision_config()
        text, qk_norm = self.text_config()
        vision |= {"spatial_merge_size": self.size, "out_hidden_size": text["hidden_size"]}
        if not self.deepstack:
            vision["deepstack_visual_indexes"] = []
        config = self.family.model_class.config_class(
            vision_config=vision,
            text_config=text,
            tie_word_embeddings=text["tie_word_embeddings"],
            merger=self.spec.stored(),
            vision_rope=rope,
            qk_norm=qk_norm,
        )
        if self.layers:
            self.family.keep_layers(config, self.layers)
        return config

    def pixels(self) -> Pixels:
        vision, _ = self.vision_config()
        return read_pixels(self.vision, vision["patch_size"] * vision.get("spatial_merge_size", 2))

    def build(self, seed: int) -> tuple[VLM, Preprocessing]:
        config = self.config()
        tower, last_norm = self.vision_weights()
        weights = tower | self.language_weights(config.text_config.num_hidden_layers)
        tied = HEAD not in weights
        config.tie_word_embeddings = config.text_config.tie_word_embeddings = tied

        tokenizer = self.family.tokenizer(self.language)
        for key, token in self.family.chat.token_keys.items():
            setattr(config, key, tokenizer.convert_tokens_to_ids(token))
        tokens = max(config.text_config.vocab_size, max(tokenizer.get_vocab().values()) + 1)
        config.text_config.vocab_size = tokens
        weights[EMBEDDINGS] = with_rows(weights[EMBEDDINGS], tokens)
        weights[HEAD] = weights[EMBEDDINGS] if tied else with_rows(weights[HEAD], tokens)

        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in weights.values()))
        weights = {name: tensor.to(dtype) for name, tensor in weights.items()}
        preprocessing = self.family.preprocessing_with(tokenizer, self.vision, config, self.pixels())
        preprocessing = replace(preprocessing, generation=read_generation(self.language))
        return self.family.with_new_mergers(config, weights, seed, last_norm), preprocessing

    def vision_config(self) -> tuple[dict[str, Any], bool]:
        """In Qwen3-VL's words, and whether the tower has rotary positions."""
        kind = model_type(self.vision)
        require_tower(kind, self.vision)
        if kind in SIGLIP:
            return siglip_config(transformers.SiglipVisionConfig.from_pretrained(self.vision)), False
        config = self.family.read_config(self.vision)
        return config.vision_config.to_dict(), config.vision_rope

    def text_config(self) -> tuple[dict[str, Any], bool]:
        """In Qwen3-VL's words, and whether the LM norms its queries and keys."""
        kind = model_type(self.language)
        require_language(kind, self.language)
        if kind in QWEN_VL:
            config = self.family.read_config(self.language)
            return config.text_config.to_dict() | {"tie_word_embeddings": config.tie_word_embeddings}, config.qk_norm
        config = getattr(transformers, LANGUAGE_MODELS[kind]).config_class.from_pretrained(self.language)
        if "sliding_attention" in (getattr(config, "layer_types", None) or []):
            raise UserError("This LM uses sliding-window attention, which Qwen3-VL's does not have.")
        text = {key: getattr(config, key) for key in [*TEXT_KEYS, "tie_word_embeddings"]}
        # Text has the same position on all three axes, so M-RoPE leaves its logits as they were.
        return text | {"rope_parameters": config.rope_parameters | mrope(config.head_dim)}, kind == "qwen3"

    def vision_weights(self) -> tuple[Weights, Weights]:
        """Without mergers; and SigLIP's last norm, from which the main merger's first one starts."""
        if model_type(self.vision) in SIGLIP:
            return siglip_weights(load_exactly("SiglipVisionModel", self.vision, unused=("text_model.", "logit_")))
        weights = self.load_qwen_vl(self.vision).state_dict()
        return {name: tensor for name, tensor in weights.items() if self.family.part_of(name) == "vision"}, {}

    def language_weights(self, layers: int) -> Weights:
        """Without the head, if that is tied to the embeddings."""
        kind = model_type(self.language)
        if kind in QWEN_VL:
            model = self.load_qwen_vl(self.language)
            body = model.lm
        else:
            model = load_exactly(LANGUAGE_MODELS[kind], self.language)
            body = model.model
        del body.layers[layers:]
        weights = body.state_dict(prefix="model.language_model.")
        if model.lm_head.weight is not body.embed_tokens.weight:
            weights[HEAD] = model.lm_head.weight.detach()
        return weights

    def load_qwen_vl(self, folder: Path) -> VLM:
        return self.family.load(folder, self.family.read_config(folder), "auto")


def model_type(folder: Path) -> str:
    return read_json(folder / "config.json").get("model_type", "unknown")


def load_exactly(class_name: str, folder: Path, unused: tuple[str, ...] = ()) -> transformers.PreTrainedModel:
    """`unused` are the prefixes of weights that the class has no place for."""
    model, info = getattr(transformers, class_name).from_pretrained(
        folder, dtype="auto", **LOAD_OPTIONS, attn_implementation="eager",
        output_loading_info=True, ignore_mismatched_sizes=True,
    )  # fmt: skip
    unexpected = [name for name in info["unexpected_keys"] if not name.startswith(unused)]
    require_exact_weights(folder, info["missing_keys"], unexpected, info["mismatched_keys"])
    return model


def with_rows(table: Tensor, tokens: int) -> Tensor:
    """New tokens start at the mean embedding, where they change no other logit and are never the likeliest."""
    if len(table) == tokens:
        return table
    mean = table.float().mean(0).to(table.dtype)
    return torch.cat([table, mean.expand(tokens - len(table), -1)])


def siglip_config(config: transformers.PreTrainedConfig) -> dict[str, Any]:
    """SigLIP's ViT is Qwen3-VL's without 2D RoPE. Its pooling head has no part here."""
    if config.layer_norm_eps != 1e-6:
        raise UserError(f"This SigLIP has layer_norm_eps {config.layer_norm_eps}; Qwen3-VL's ViT uses 1e-6.")
    depth = config.num_hidden_layers
    return {
        "depth": depth,
        "num_heads": config.num_attention_heads,
        "num_position_embeddings": (config.image_size // config.patch_size) ** 2,
        # After each of the first three quarters, as 5, 11 and 17 are in Qwen3-VL's 24 blocks.
        "deepstack_visual_indexes": sorted({max(0, depth * quarter // 4 - 1) for quarter in (1, 2, 3)}),
        **{key: getattr(config, key) for key in ("hidden_size", "intermediate_size", "hidden_act", "patch_size")},
    }


def siglip_weights(model: transformers.PreTrainedModel) -> tuple[Weights, Weights]:
    source = {name.removeprefix("vision_model."): tensor for name, tensor in model.state_dict().items()}
    # A picture enters as two equal frames, so each gets half of the kernel.
    kernel = source["embeddings.patch_embedding.weight"].unsqueeze(2).repeat(1, 1, FRAMES_PER_PATCH, 1, 1)
    weights = {
        "patch_embed.proj.weight": kernel / FRAMES_PER_PATCH,
        "patch_embed.proj.bias": source["embeddings.patch_embedding.bias"],
        "pos_embed.weight": source["embeddings.position_embedding.weight"],
    }
    for layer in range(model.config.num_hidden_layers):
        theirs, ours = f"encoder.layers.{layer}", f"blocks.{layer}"
        for part in ("weight", "bias"):
            weights |= {f"{ours}.{new}.{part}": source[f"{theirs}.{old}.{part}"] for old, new in SIGLIP_NAMES.items()}
            qkv = [source[f"{theirs}.self_attn.{letter}_proj.{part}"] for letter in "qkv"]
            weights[f"{ours}.attn.qkv.{part}"] = torch.cat(qkv)
    last_norm = {part: source[f"post_layernorm.{part}"] for part in ("weight", "bias")}
    return {f"model.visual.{name}": tensor for name, tensor in weights.items()}, last_norm
