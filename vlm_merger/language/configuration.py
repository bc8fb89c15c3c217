"""Qwen3's config, plus the settings of the sparse attention."""

from typing import Any

from transformers import Qwen3Config

from vlm_merger.errors import UserError
from vlm_merger.language.spec import AttentionSpec

FORMAT_VERSION = 1


class SparseLMConfig(Qwen3Config):
    model_type = "sparse_lm"

    format_version: int = FORMAT_VERSION
    sparse_attention: dict[str, Any] | None = None  # the fields of AttentionSpec that Qwen3's config lacks

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise UserError(f"This model has format {self.format_version}. Upgrade vlm-merger to open it.")
        super().__post_init__(**kwargs)

    def attention_spec(self) -> AttentionSpec:
        return AttentionSpec(
            width=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_width=self.head_dim,
            **self.sparse_attention or {},
        )
