"""Mean pooling."""

from torch import Tensor, nn


class MeanPool(nn.Module):
    elastic = True

    def __init__(self, dim: int, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor, grid_thw: Tensor, size: int | None = None) -> Tensor:
        """x [N,d] → [B,d]."""
        return x.unflatten(0, (-1, (size or self.size) ** 2)).mean(1)
