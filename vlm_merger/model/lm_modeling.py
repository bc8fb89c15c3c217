"""Qwen3 with block-sparse attention in every layer."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3ForCausalLM, Qwen3Model, Qwen3PreTrainedModel
from transformers.cache_utils import DynamicLayer

from .errors import UserError
from .exact_loading import ExactLoading
from .lm_attention import AttentionMemory, SparseAttention
from .lm_summaries import AttentionSpec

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


class MemoryLayer(DynamicLayer):
    """One memory for the whole batch, or once it has been padded, one for each row."""

    is_croppable = False

    def __init__(self, batch: int, groups: int) -> None:
        super().__init__()
        self.batch = batch
        self.groups = groups
        self.memories = [AttentionMemory()]
        self.length = 0

    @classmethod
    def of(cls, cache: Any, number: int, batch: int, groups: int) -> "MemoryLayer":
        """Takes the place of the empty layer that `generate` made."""
        cache.layers.extend(DynamicLayer() for _ in range(len(cache.layers), number + 1))
        layer = cache.layers[number]
        if not isinstance(layer, cls) and (type(layer) is not DynamicLayer or layer.get_seq_length()):
            raise UserError("This model keeps block summaries, so it needs the default cache, empty at first.")
        if not layer.get_seq_length():
            layer = cache.layers[number] = cls(batch, groups)
        return layer

    def by_row(self) -> list[AttentionMemory]:
        if len(self.memories) < self.batch:
            self.memories = [self.memories[0].select([row], self.groups) for row in range(self.batch)]
        return self.memories

    def get_seq_length(self) -> int:
        """With the padding, as `generate` counts."""
        return self.length

    def batch_select_indices(self, indices: Tensor) -> None:
        rows = indices.tolist()
        if len(self.memories) == 1:
            self.memories = [self.memories[0].select(rows, self.groups)]
        else:
            self.memories = [self.memories[row].select([0], self.groups) for row in rows]
        self.batch = len(rows)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.batch).repeat_interleave(repeats))

    def reset(self) -> None:
        self.memories = [AttentionMemory()]
        self.length = 0

    def crop(self, tokens: int) -> None:
        raise UserError("A summarised block cannot be taken back, so this cache cannot be cropped.")


class DecoderAttention(SparseAttention):
    """The layer, as Qwen3's decoder calls it. Positions count a row's tokens; `position_ids` are not read."""

    def __init__(self, config: SparseLMConfig, number: int) -> None:
        super().__init__(config.attention_spec())
        self.number = number

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, None]:
        """hidden_states [B,L,d], attention_mask [B,past+L] or None where these L tokens have no padding."""
        batch, length, _ = hidden_states.shape
        groups = self.spec.kv_heads
        cache = kwargs.get("cache", kwargs.get("past_key_values"))  # its older name
        kept = MemoryLayer(batch, groups) if cache is None else MemoryLayer.of(cache, self.number, batch, groups)
        kept.length += length
        if attention_mask is None and len(kept.memories) == 1:
            return super().forward(hidden_states, kept.memories[0]), None
        # Padding would shift the blocks, so each row goes alone and without it.
        output = torch.zeros_like(hidden_states)
        for row, memory in enumerate(kept.by_row()):
            real = slice(None) if attention_mask is None else attention_mask[row, -length:].bool()
            x = hidden_states[row, real]
            if len(x):
                output[row, real] = super().forward(x.unsqueeze(0), memory).squeeze(0).to(output.dtype)
        return output, None


class SparseLMModel(Qwen3Model):
    config_class = SparseLMConfig

    def __init__(self, config: SparseLMConfig) -> None:
        super().__init__(config)
        for number, layer in enumerate(self.layers):
            layer.self_attn = DecoderAttention(config, number)

    def forward(self, input_ids: Tensor | None = None, attention_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        if attention_mask is not None and getattr(attention_mask, "ndim", None) != 2:
            raise UserError("This model takes only a padding mask [batch, tokens], and only the default cache.")
        padding = None if attention_mask is None or attention_mask.all() else attention_mask
        # Given a dict, Qwen3 builds no L×L mask.
        return super().forward(input_ids, {"full_attention": padding}, *args, **kwargs)


class SparseLMForCausalLM(ExactLoading, Qwen3ForCausalLM):
    config_class = SparseLMConfig
    _is_stateful = True  # which makes `generate` refuse the methods that crop the cache
    _can_compile_fullgraph = False

    def __init__(self, config: SparseLMConfig) -> None:
        Qwen3PreTrainedModel.__init__(self, config)
        self.model = SparseLMModel(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
