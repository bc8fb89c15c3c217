"""The test-time regression compressor."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import UserError
from .neighbours import depthwise_conv, neighbour_table, own_table
from .ridge import full_precision, initial_rho, ridge_compress, solve_dtype
from .ttr_fused import FusedTTR
from .ttr_reference import direct_ttr

Kernel = Literal["fused", "triton", "reference"]
# The paper's ablations. The first of each is its choice.
CHOICES = {"targets": ("linear", "constant", "deep"), "keys": ("unit", "raw"), "ridge": ("diagonal", "scalar", "fixed")}


class TTR(nn.Module):
    """Each block becomes the ridge regression from its unit-length tokens to learned scalar targets."""

    elastic = True
    kernel: Kernel = "fused"

    def __init__(
        self,
        dim: int,
        size: int,
        conv: bool = False,
        ridge_floor: float = 0.01,
        ridge_init: float = 0.1,
        targets: str = "linear",
        keys: str = "unit",
        ridge: str = "diagonal",
    ) -> None:
        super().__init__()
        for name, choice in {"targets": targets, "keys": keys, "ridge": ridge}.items():
            if choice not in CHOICES[name]:
                raise UserError(f"{name} must be one of {', '.join(CHOICES[name])}, not {choice!r}.")
        if not ridge_init > 0:
            raise UserError(f"ridge_init must be above 0, not {ridge_init}.")
        if conv and targets == "constant":
            raise UserError("Constant targets leave the convolution nothing to do. Use the merger ttr.")
        self.size = size
        self.ridge_floor = ridge_floor
        self.ridge_init = ridge_init
        self.unit_keys = keys == "unit"
        self.value_weight = None if targets == "constant" else nn.Parameter(torch.empty(dim))
        self.ridge_rho = None if ridge == "fixed" else nn.Parameter(torch.empty(dim if ridge == "diagonal" else 1))
        self.value_conv_weight = nn.Parameter(torch.empty(dim, 1, 3, 3)) if conv else None
        self.value_hidden = nn.Linear(dim, dim) if targets == "deep" else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.value_weight is not None:
            nn.init.normal_(self.value_weight, std=0.02)
        if self.ridge_rho is not None:
            nn.init.constant_(self.ridge_rho, initial_rho(self.ridge_floor, self.ridge_init))
        if self.value_conv_weight is not None:
            nn.init.zeros_(self.value_conv_weight)
            if not getattr(self.value_conv_weight, "_is_hf_initialized", False):  # set on weights already loaded
                nn.init.ones_(self.value_conv_weight[:, :, 1, 1])

    def shared_inputs(self, grid_thw: Tensor, patches: int, size: int | None = None) -> dict[str, Tensor]:
        """What `forward` derives from the grid alone, so that a tower's four mergers compute it once."""
        if self.value_conv_weight is None:
            return {"table": own_table(patches, grid_thw.device)}
        return {"table": neighbour_table(grid_thw, size or self.size, patches)}

    def ridge(self, x: Tensor) -> Tensor:
        """D [d], in the dtype of the solve."""
        if self.ridge_rho is None:
            return x.new_full(x.shape[-1:], self.ridge_init, dtype=solve_dtype(x))
        return (self.ridge_floor + F.softplus(self.ridge_rho.to(solve_dtype(x)))).expand(x.shape[-1]).contiguous()

    def targets(self, x: Tensor, table: Tensor, size: int | None = None) -> Tensor:
        """x [N,d] → v [B,T]. The fast kernels never call this; they fold linear targets into the solve."""
        size = size or self.size
        if self.value_weight is None:
            return x.new_ones(len(x)).view(-1, size**2)
        if self.value_conv_weight is not None:
            x = depthwise_conv(x, self.value_conv_weight, table)
        if self.value_hidden is not None:
            x = F.gelu(self.value_hidden(x))
        with full_precision(x.device):
            return (x.to(solve_dtype(x)) @ self.value_weight.to(solve_dtype(x))).view(-1, size**2)

    def forward(self, x: Tensor, grid_thw: Tensor, table: Tensor | None = None, size: int | None = None) -> Tensor:
        """x [N,d], grid_thw [images,3] → [B,d]."""
        size = size or self.size
        if table is None:
            table = self.shared_inputs(grid_thw.to(x.device), len(x), size)["table"]
        blocks = x.contiguous().view(-1, size**2, x.shape[-1])
        ridge = self.ridge(x)
        if self.value_weight is None or self.value_hidden is not None or not self.unit_keys:
            return ridge_compress(blocks, self.targets(x, table, size), ridge, self.unit_keys)

        a = self.value_weight.to(ridge.dtype)
        conv = self.value_conv_weight
        if self.kernel == "reference":
            return direct_ttr(x, grid_thw, size, a, ridge, conv)
        # aᵀ conv(x) is a sum of one scalar from each neighbour, so the convolution folds into a.
        U = a.unsqueeze(0) if conv is None else (a * conv.flatten(1).T).contiguous()
        if self.kernel == "triton":
            from .ttr_triton import TritonTTR

            return TritonTTR.apply(blocks, U, ridge, table)
        return FusedTTR.apply(blocks, U, ridge, table)
