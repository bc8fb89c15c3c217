"""Mean pooling plus a depthwise 3×3 convolution of the pooled frame, in the manner of MobileVLM V2's LDPv2."""

import torch
from torch import Tensor, nn

from .mean_pool import MeanPool
from .neighbours import depthwise_conv, neighbour_table


class ConvPool(MeanPool):
    def __init__(self, dim: int, size: int) -> None:
        super().__init__(dim, size)
        self.conv_weight = nn.Parameter(torch.empty(dim, 1, 3, 3))
        self.conv_bias = nn.Parameter(torch.empty(dim))
        for parameter in (self.conv_weight, self.conv_bias):
            nn.init.uniform_(parameter, -1 / 3, 1 / 3)  # as nn.Conv2d starts, with a fan-in of 9

    def shared_inputs(self, grid_thw: Tensor, patches: int, size: int | None = None) -> dict[str, Tensor]:
        size = size or self.size
        blocks_thw = torch.cat([grid_thw[:, :1], grid_thw[:, 1:] // size], dim=1)
        return {"table": neighbour_table(blocks_thw, 1, patches // size**2)}

    def forward(self, x: Tensor, grid_thw: Tensor, table: Tensor | None = None, size: int | None = None) -> Tensor:  # type: ignore[override]
        """x [N,d], grid_thw [images,3] → [B,d]."""
        if table is None:
            table = self.shared_inputs(grid_thw.to(x.device), len(x), size)["table"]
        pooled = super().forward(x, grid_thw, size)
        return pooled + depthwise_conv(pooled, self.conv_weight, table) + self.conv_bias
