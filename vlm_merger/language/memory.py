"""What a layer keeps of the tokens that it has seen. As a decoding cache, it grows with each call."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

SPARE = 1.125


@dataclass
class Growing:
    """A tensor that grows along its second axis. It keeps some room, so that a new token does not copy the old ones."""

    length: int = 0
    room: Tensor = field(default_factory=lambda: torch.empty(0, 0))

    @property
    def all(self) -> Tensor:
        return self.room[:, : self.length]

    def append(self, new: Tensor) -> None:
        end = self.length + new.shape[1]
        if not self.length:
            self.room = new
        elif new.requires_grad:  # writing in place would spoil the earlier calls' graphs
            self.room = torch.cat([self.all, new], dim=1)
        else:
            if end > self.room.shape[1]:
                spare = new.new_empty(len(new), int(SPARE * end) - self.length, *new.shape[2:])
                self.room = torch.cat([self.all, spare], dim=1)
            self.room[:, self.length : end] = new
        self.length = end

    def select(self, rows: list[int]) -> "Growing":
        return Growing(self.length, self.room[rows]) if self.length else Growing()


@dataclass
class Memory:
    """Z counts the KV groups of all B sequences, and h a group's heads."""

    keys: Growing = field(default_factory=Growing)  # [Z,N,e], rotated
    values: Growing = field(default_factory=Growing)  # [Z,N,e]
    block_keys: Growing = field(default_factory=Growing)  # κ [Z,C,e]
    block_biases: Growing = field(default_factory=Growing)  # [Z,C,h]
    pending: Tensor | None = None  # [B, N mod S, d]: the inputs of the unfinished block

    def select(self, sequences: list[int], groups: int) -> "Memory":
        """A copy with these of the B sequences, each of which has `groups` KV groups."""
        rows = [sequence * groups + group for sequence in sequences for group in range(groups)]
        grown = {name: part.select(rows) for name, part in vars(self).items() if isinstance(part, Growing)}
        return Memory(**grown, pending=None if self.pending is None else self.pending[sequences])
