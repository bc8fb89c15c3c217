"""Qwen3 with block-sparse attention in every layer."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3ForCausalLM, Qwen3Model, Qwen3PreTrainedModel

from vlm_merger.errors import UserError
from vlm_merger.language.cache import MemoryLayer
from vlm_merger.language.configuration import SparseLMConfig
from vlm_merger.language.layer import SparseAttention
from vlm_merger.model.exact_loading import ExactLoading


class DecoderAttention(SparseAttention):
    """The layer, as Qwen3's decoder calls it. Positions count a row's tokens; `position_ids` are not read."""

    def __init__(self, config: SparseLMConfig, number: int) -> None:
        super().__init__(config.attention_spec())
        self.number = number

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, None]:
        """hidden_states [B,L,d], attention_mask [B,past+L] or None where these L tokens have no padding."""
        (batch, length, _), groups = hidden_states.shape, self.spec.kv_heads
        cache = kwargs.get("cache", kwargs.get("past_key_values"))  # its older name
        kept = MemoryLayer(batch, groups) if cache is None else MemoryLayer.of(cache, self.number, batch, groups)
        kept.length += length
        if attention_mask is None and len(kept.memories) == 1:
            return super().forward(hidden_states, kept.memories[0]), None
        # Padding would shift the blocks, so each row goes alone and without it.
        output = torch.zeros_like(hidden_states)
        for row, memory in enumerate(kept.by_row()):
            real = slice(None) if attention_mask is None else attention_mask[row, -length:].bool()
            if len(x := hidden_states[row, real]):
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
        self.model, self.vocab_size = SparseLMModel(config), config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
