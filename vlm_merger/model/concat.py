"""The MLP merger's compressor, which compresses nothing."""

from torch import Tensor, nn


class Concatenate(nn.Module):
    projector_init = "fan_in"
    concatenates = True  # so the merger needs no norm after it, and one such merger can take another's weights

    def __init__(self, dim: int, size: int) -> None:
        super().__init__()
        self.out_dim = dim * size * size

    def forward(self, x: Tensor, grid_thw: Tensor) -> Tensor:
        """x [N,d] → [B,T·d]."""
        return x.reshape(-1, self.out_dim)
