"""The model types that work. A variant is one of transformers' model types; its family has the code for it."""

from dataclasses import dataclass
from typing import Literal

Trait = Literal[
    "any_towers",  # it also takes a SigLIP tower, a Llama-style LM, and the layout of TTR's authors
    "experts",
    "shared_expert",
    "transposed_experts",  # in its makers' files
    "linear_attention",
    "indexer",  # its attention reads only the keys that an indexer picks
    "ngrams",  # it has n-gram embeddings
    "stock_video",  # a SmolVLM whose stock processor takes videos
]


@dataclass(frozen=True)
class Variant:
    name: str  # transformers' `model_type`
    title: str
    family: Literal["qwen", "smolvlm"]
    prefix: str  # of its classes' names in transformers
    traits: tuple[Trait, ...] = ()
    in_vllm: bool = True

    @property
    def own_type(self) -> str:
        """The `model_type` of an export with code, so that transformers does not take it for a stock model."""
        return "vlm_merger" if self.name == "qwen3_vl" else f"vlm_merger_{self.name}"

    @property
    def own_prefix(self) -> str:
        """Of our classes' names, which exports store."""
        return "MergerVL" if self.name == "qwen3_vl" else f"Merger{self.prefix}"

    @property
    def architecture(self) -> str:
        return f"{self.prefix}ForConditionalGeneration"

    @property
    def own_architecture(self) -> str:
        return f"{self.own_prefix}ForConditionalGeneration"


HYBRID_MOE: tuple[Trait, ...] = ("linear_attention", "experts", "shared_expert")
VARIANTS = [
    Variant("qwen3_vl", "Qwen3-VL", "qwen", "Qwen3VL", ("any_towers",)),
    Variant("qwen3_vl_moe", "Qwen3-VL-MoE", "qwen", "Qwen3VLMoe", ("experts", "transposed_experts")),
    Variant("qwen3_5", "Qwen3.5", "qwen", "Qwen3_5", ("linear_attention",)),
    Variant("qwen3_5_moe", "Qwen3.5-MoE", "qwen", "Qwen3_5Moe", HYBRID_MOE),
    # vLLM has no dense Qwen4, and opens Qwen4-MoE only through an adapter for the stock config.
    Variant("qwen4", "Qwen4", "qwen", "Qwen4", ("linear_attention", "indexer"), in_vllm=False),
    Variant("qwen4_moe", "Qwen4-MoE", "qwen", "Qwen4Moe", (*HYBRID_MOE, "indexer", "ngrams"), in_vllm=False),
    Variant("qwen4_exp", "Qwen4-Exp", "qwen", "Qwen4Exp", (*HYBRID_MOE, "indexer", "ngrams")),
    Variant("idefics3", "SmolVLM", "smolvlm", "Idefics3"),
    Variant("smolvlm", "SmolVLM2", "smolvlm", "SmolVLM", ("stock_video",)),
]


def variant_of(model_type: str) -> Variant | None:
    """By its stock type, or by ours."""
    return next((variant for variant in VARIANTS if model_type in (variant.name, variant.own_type)), None)
