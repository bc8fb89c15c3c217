"""TTR with several targets for each block. It is ours, not the paper's."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .errors import UserError
from .neighbours import sum_taps
from .ridge import full_precision, patch_weights
from .ttr import TTR


def summarise(blocks: Tensor, U: Tensor, ridge: Tensor, table: Tensor) -> Tensor:
    """blocks [B,T,d], U [m,9,d], ridge [d], table [N,9] → [B,m·d]. U and ridge come in the dtype of the solve."""
    with full_precision(blocks.device):
        X = blocks.to(U.dtype)
        taps = (X.flatten(0, 1) @ U.flatten(0, 1).T).unflatten(1, U.shape[:2])
        v = torch.stack([sum_taps(own, table).view(X.shape[:2]) for own in taps.unbind(1)], dim=1)
        alpha, scaled = patch_weights(X.unsqueeze(1), v, ridge)  # one factor serves all m
        return (alpha @ scaled.squeeze(1)).flatten(1).to(blocks.dtype)


class MultiTTR(TTR):
    """The summaries stand side by side. With four, the projector has MLP 2×2's shape at any block size."""

    projector_init = "fan_in"
    value_weight: nn.Parameter
    value_conv_weight: nn.Parameter

    def __init__(
        self, dim: int, size: int, summaries: int = 4, ridge_floor: float = 0.01, ridge_init: float = 0.1
    ) -> None:
        if not isinstance(summaries, int) or summaries < 1:
            raise UserError(f"summaries must be a whole number from 1, not {summaries!r}.")
        super().__init__(dim, size, conv=True, ridge_floor=ridge_floor, ridge_init=ridge_init)
        self.value_weight = nn.Parameter(torch.empty(summaries, dim))
        self.out_dim = summaries * dim
        self.reset_parameters()

    def forward(self, x: Tensor, grid_thw: Tensor, table: Tensor | None = None, size: int | None = None) -> Tensor:
        """x [N,d], grid_thw [images,3] → [B,m·d]."""
        if table is None:
            table = self.shared_inputs(grid_thw.to(x.device), len(x), size)["table"]
        blocks = x.reshape(-1, (size or self.size) ** 2, x.shape[-1])
        ridge = self.ridge(x)
        U = self.value_weight.to(ridge.dtype).unsqueeze(1) * self.value_conv_weight.flatten(1).T
        # Solving again in the backward pass spares two float32 copies of x.
        return checkpoint(summarise, blocks, U, ridge, table, use_reentrant=False, preserve_rng_state=False)
