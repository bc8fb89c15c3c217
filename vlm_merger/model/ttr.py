"""The test-time regression compressor."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .neighbours import neighbour_table, own_table
from .ridge import solve_dtype
from .ttr_fused import FusedTTR
from .ttr_reference import direct_ttr

Kernel = Literal["fused", "triton", "reference"]


class TTR(nn.Module):
    """Each block becomes the ridge regression from its unit-length tokens to learned scalar targets."""

    kernel: Kernel = "fused"

    def __init__(
        self, dim: int, size: int, conv: bool = False, ridge_floor: float = 0.01, ridge_init: float = 0.1
    ) -> None:
        super().__init__()
        if not 0 < ridge_floor < ridge_init:
            raise ValueError(f"Expected 0 < ridge_floor < ridge_init, got {ridge_floor} and {ridge_init}.")
        self.size, self.ridge_floor, self.ridge_init = size, ridge_floor, ridge_init
        self.value_weight = nn.Parameter(torch.empty(dim))
        self.ridge_rho = nn.Parameter(torch.empty(dim))
        self.value_conv_weight = nn.Parameter(torch.empty(dim, 1, 3, 3)) if conv else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.value_weight, std=0.02)
        nn.init.constant_(self.ridge_rho, math.log(math.expm1(self.ridge_init - self.ridge_floor)))
        if self.value_conv_weight is not None:
            nn.init.zeros_(self.value_conv_weight)
            if not getattr(self.value_conv_weight, "_is_hf_initialized", False):  # set on weights already loaded
                nn.init.ones_(self.value_conv_weight[:, :, 1, 1])

    def shared_inputs(self, grid_thw: Tensor, patches: int) -> dict[str, Tensor]:
        """What `forward` derives from the grid alone, so that a tower's four mergers compute it once."""
        if self.value_conv_weight is None:
            return {"table": own_table(patches, grid_thw.device)}
        return {"table": neighbour_table(grid_thw, self.size, patches)}

    def forward(self, x: Tensor, grid_thw: Tensor, table: Tensor | None = None) -> Tensor:
        """x [N,d], grid_thw [images,3] → [B,d]."""
        a, conv = self.value_weight.to(solve_dtype(x)), self.value_conv_weight
        ridge = self.ridge_floor + F.softplus(self.ridge_rho.to(a.dtype))
        if self.kernel == "reference":
            return direct_ttr(x, grid_thw, self.size, a, ridge, conv)
        if table is None:
            table = self.shared_inputs(grid_thw.to(x.device), len(x))["table"]
        # aᵀ conv(x) is a sum of one scalar from each neighbour, so the convolution folds into a.
        U = a.unsqueeze(0) if conv is None else (a * conv.flatten(1).T).contiguous()
        blocks = x.contiguous().view(-1, self.size**2, x.shape[-1])
        if self.kernel == "triton":
            return triton_ttr().apply(blocks, U, ridge, table)
        return FusedTTR.apply(blocks, U, ridge, table)


def triton_ttr() -> type[torch.autograd.Function]:
    try:
        from .ttr_triton import TritonTTR
    except ImportError as error:
        raise ValueError("ttr_kernel=triton needs Triton, which CUDA builds of torch bring.") from error
    return TritonTTR
