"""Gated DeltaNet on a pack. The stock layer would carry its state and its short convolution into the next sample."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from vlm_merger.families.segments import Segments


def isolate(layer: Any) -> None:
    """Each submodule still runs once a pack, as ZeRO-3 needs. Only the steps that mix tokens run once a sample."""
    # transformers hands this to flash-linear-attention where that is installed.
    delta_rule = sys.modules[type(layer).__module__].torch_chunk_gated_delta_rule

    def mixed(qkv: Tensor, decay: Tensor, beta: Tensor, kernel: Tensor) -> Tensor:
        """One sample: qkv [1,L,C], decay and beta [1,L,H] → [1,L,H,e]."""
        qkv = F.conv1d(F.pad(qkv.mT, (kernel.shape[-1] - 1, 0)), kernel, groups=len(kernel)).mT
        q, k, v = ACT2FN[layer.activation](qkv).split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
        shared = layer.num_v_heads // layer.num_k_heads
        q, k = (x.unflatten(-1, (layer.num_k_heads, -1)).repeat_interleave(shared, dim=2) for x in (q, k))
        v = v.unflatten(-1, (layer.num_v_heads, -1))
        return delta_rule(q, k, v, g=decay, beta=beta, use_qk_l2norm_in_kernel=True)[0]

    def forward(hidden_states: Tensor, *, segments: Segments, **kwargs: Any) -> Tensor:
        """[1,L,h] → [1,L,h]."""
        qkv, gate = layer.in_proj_qkv(hidden_states), layer.in_proj_z(hidden_states)
        beta = layer.in_proj_b(hidden_states).sigmoid()
        decay = -layer.A_log.float().exp() * F.softplus(layer.in_proj_a(hidden_states).float() + layer.dt_bias)
        samples = zip(*(x.split(list(segments.lengths), dim=1) for x in (qkv, decay, beta)), strict=True)
        kernel = layer.conv1d.weight
        values = torch.cat([mixed(x, g, b, kernel) for x, g, b in samples], dim=1)
        normed = layer.norm(values.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
        return layer.out_proj(normed.view_as(gate))

    layer.forward = forward
