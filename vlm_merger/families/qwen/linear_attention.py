"""Gated DeltaNet on a pack. The stock layer would carry its state and its short convolution into the next sample."""

import sys
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor, nn
from transformers.activations import ACT2FN

from vlm_merger.families.family import Segments
from vlm_merger.model.errors import UserError


def require_sound_backward() -> None:
    """With some releases of Triton, flash-linear-attention's backward pass on an H100 is wrong, or raises."""
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
    if not on_hopper or not find_spec("fla") or find_spec("tilelang"):
        return
    if Version("3.4") <= Version(version("triton")) < Version("3.7.1"):
        raise UserError(
            f"On this GPU, flash-linear-attention needs Triton 3.7.1 or later to train, and {version('triton')} is "
            "installed. Upgrade torch, which brings Triton, or install tilelang."
        )


class PackedDeltaNet(nn.Module):
    """Takes a stock layer's place, with its weights under their names.

    Each submodule still runs once a pack, as ZeRO-3 needs. Only the steps that mix tokens run once a sample.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        require_sound_backward()
        self.dt_bias = stock.dt_bias
        self.A_log = stock.A_log
        self.conv1d = stock.conv1d
        self.norm = stock.norm
        self.out_proj = stock.out_proj
        self.in_proj_qkv = stock.in_proj_qkv
        self.in_proj_z = stock.in_proj_z
        self.in_proj_b = stock.in_proj_b
        self.in_proj_a = stock.in_proj_a
        self.widths = [stock.key_dim, stock.key_dim, stock.value_dim]
        self.key_heads = stock.num_k_heads
        self.heads = stock.num_v_heads
        self.activation = stock.activation
        self.stock_module = type(stock).__module__

    def forward(self, hidden_states: Tensor, *, segments: Segments, **kwargs: Any) -> Tensor:
        """[1,L,h] → [1,L,h]."""
        qkv = self.in_proj_qkv(hidden_states)
        gate = self.in_proj_z(hidden_states)
        beta = self.in_proj_b(hidden_states).sigmoid()
        decay = -self.A_log.float().exp() * F.softplus(self.in_proj_a(hidden_states).float() + self.dt_bias)
        lengths = list(segments.lengths)
        samples = zip(qkv.split(lengths, 1), decay.split(lengths, 1), beta.split(lengths, 1), strict=True)
        kernel = self.conv1d.weight
        values = torch.cat([self.mixed(x, g, b, kernel) for x, g, b in samples], dim=1).flatten(0, 2)
        return self.out_proj(self.norm(values, gate.view_as(values)).view_as(gate))

    def mixed(self, qkv: Tensor, decay: Tensor, beta: Tensor, kernel: Tensor) -> Tensor:
        """One sample: qkv [1,L,C], decay and beta [1,L,H] → [1,L,H,e]."""
        qkv = F.conv1d(F.pad(qkv.mT, (kernel.shape[-1] - 1, 0)), kernel, groups=len(kernel)).mT
        q, k, v = ACT2FN[self.activation](qkv).split(self.widths, dim=-1)
        repeats = self.heads // self.key_heads
        q = q.unflatten(-1, (self.key_heads, -1)).repeat_interleave(repeats, 2)
        k = k.unflatten(-1, (self.key_heads, -1)).repeat_interleave(repeats, 2)
        # transformers hands this to flash-linear-attention where that is installed.
        delta_rule = sys.modules[self.stock_module].torch_chunk_gated_delta_rule
        return delta_rule(q, k, v.unflatten(-1, (self.heads, -1)), g=decay, beta=beta, use_qk_l2norm_in_kernel=True)[0]
