"""A tower and a language model from different sources, poured into Qwen3-VL."""

from vlm_merger.families.qwen.towers import Language, Vision
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.modeling import MergerVLConfig


def trim(vision: Vision, language: Language, deepstack: bool, layers: int | None) -> None:
    if not deepstack:
        vision.config["deepstack_visual_indexes"] = []
    if layers:
        language.config["num_hidden_layers"] = layers


def joint_config(vision: Vision, language: Language, spec: MergerSpec, size: int, **token_ids: int) -> MergerVLConfig:
    merged = {"spatial_merge_size": size, "out_hidden_size": language.config["hidden_size"]}
    return MergerVLConfig(
        vision_config=vision.config | merged,
        text_config=language.config | {"tie_word_embeddings": language.head is None},
        tie_word_embeddings=language.head is None,
        merger=spec.stored(),
        vision_rope=vision.rope,
        qk_norm=language.qk_norm,
        **token_ids,
    )
