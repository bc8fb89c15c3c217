"""Qwen3-VL's config, plus the merger and the two switches that let other towers in."""

from typing import Any

from transformers import Qwen3VLConfig

FORMAT_VERSION = 1

# Written in place of a width that the text config repeats. The stock config class refuses it and prints it,
# where it would otherwise build the wrong model.
STOCK_GUARD = "not a stock Qwen3-VL: load it with AutoModelForImageTextToText and trust_remote_code=True"


class MergerVLConfig(Qwen3VLConfig):
    """The defaults are stock Qwen3-VL. The block size is `vision_config.spatial_merge_size`."""

    model_type = "vlm_merger"

    format_version: int = FORMAT_VERSION
    merger: dict[str, Any] | None = None  # the fields of MergerSpec
    vision_rope: bool = True  # False for a SigLIP tower
    qk_norm: bool = True  # False for a Llama-style LM

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(f"This model has format {self.format_version}. Upgrade vlm-merger to open it.")
        if isinstance(self.vision_config, dict) and self.vision_config.get("out_hidden_size") == STOCK_GUARD:
            self.vision_config: Any = self.vision_config | {"out_hidden_size": self.text_config["hidden_size"]}
        self.merger = self.merger or {"kind": "mlp"}
        super().__post_init__(**kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        saved = super().to_diff_dict()
        saved["vision_config"]["out_hidden_size"] = STOCK_GUARD
        return saved
