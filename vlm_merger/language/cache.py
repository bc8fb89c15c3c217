"""A layer's `Memory`, inside transformers' DynamicCache."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from vlm_merger.errors import UserError
from vlm_merger.language.memory import Memory


class MemoryLayer(DynamicLayer):
    """One memory for the whole batch, or once it has been padded, one for each row."""

    is_croppable = False

    def __init__(self, batch: int, groups: int) -> None:
        super().__init__()
        self.batch, self.groups, self.memories, self.length = batch, groups, [Memory()], 0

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

    def by_row(self) -> list[Memory]:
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
        self.memories, self.length = [Memory()], 0

    def crop(self, tokens: int) -> None:
        raise UserError("A summarised block cannot be taken back, so this cache cannot be cropped.")
