"""One attention layer: a local window, and the far blocks whose summaries answer a query best."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from vlm_merger.language.attend import attend
from vlm_merger.language.memory import Memory
from vlm_merger.language.rotation import frequencies, rotate
from vlm_merger.language.spec import AttentionSpec
from vlm_merger.language.summaries import INITIAL_STD, build_summary


class SparseAttention(nn.Module):
    """Inside, Z counts the KV groups of all B sequences, and h a group's heads."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__()
        self.spec, d, e = spec, spec.width, spec.head_width
        self.q_proj, self.o_proj = nn.Linear(d, spec.heads * e, bias=False), nn.Linear(spec.heads * e, d, bias=False)
        self.k_proj, self.v_proj = (nn.Linear(d, spec.kv_heads * e, bias=False) for _ in range(2))
        self.q_norm, self.k_norm = (nn.RMSNorm(e, eps=1e-6) for _ in range(2))
        if spec.retrieves:
            self.calibration_down = nn.Linear(d, spec.calibration_rank, bias=False)
            self.calibration_up = nn.Linear(spec.calibration_rank, spec.heads * e, bias=False)
            self.r_norm, self.summary = nn.RMSNorm(e, eps=1e-6), build_summary(spec)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=INITIAL_STD)

    def by_group(self, x: Tensor) -> Tensor:
        """[B,L,heads·e] → [Z,L,h,e]."""
        return rearrange(x, "b l (g h e) -> (b g) l h e", g=self.spec.kv_heads, e=self.spec.head_width)

    def keys_of(self, x: Tensor) -> Tensor:
        """[B,L,d] → [Z,L,e], not rotated."""
        return self.k_norm(self.by_group(self.k_proj(x)).squeeze(2))

    def take_in(self, x: Tensor, memory: Memory, shift: int = 0) -> tuple[Tensor, Tensor]:
        """Adds x [B,L,d] to `memory`, and returns its queries and retrieval queries, [Z,L,h,e] each."""
        positions = torch.arange(x.shape[1], device=x.device) + memory.keys.length + shift
        omega, projected = frequencies(self.spec, x), self.q_proj(x)
        memory.keys.append(rotate(self.keys_of(x), positions, omega))
        memory.values.append(self.by_group(self.v_proj(x)).squeeze(2))
        q = rotate(self.q_norm(self.by_group(projected)), positions, omega)
        if not self.spec.retrieves:
            return q, q
        calibrated = projected + self.calibration_up(self.calibration_down(x))
        r = rotate(self.r_norm(self.by_group(calibrated)), positions, omega)

        size, waiting = self.spec.block, x if memory.pending is None else torch.cat([memory.pending, x], dim=1)
        finished = waiting.shape[1] // size
        memory.pending = waiting[:, finished * size :].clone()  # a view would keep all of x
        if finished:
            last = slice(size - 1 - (waiting.shape[1] - x.shape[1]), None, size)  # each block's last token, in x
            keys = memory.keys.all[:, -waiting.shape[1] :]
            blocks, keys = (t[:, : finished * size].unflatten(1, (finished, size)) for t in (waiting, keys))
            summaries, biases = self.summary(blocks, r[:, last], keys)
            kappa = self.keys_of(summaries)
            memory.block_keys.append(rotate(kappa, positions[last], omega) if self.spec.rotate_summaries else kappa)
            memory.block_biases.append(biases)
        return q, r

    def forward(self, x: Tensor, memory: Memory | None = None, shift: int = 0) -> Tensor:
        """x [B,L,d] → [B,L,d]. x follows what `memory` holds, and joins it. `shift` moves only the rotations."""
        memory = memory or Memory()
        q, r = self.take_in(x, memory, shift)
        output = attend_fully(q, memory) if self.spec.kind == "full" else attend(q, r, memory, self.spec)
        return self.o_proj(rearrange(output, "(b g) l h e -> b l (g h e)", b=len(x)))


def attend_fully(q: Tensor, memory: Memory) -> Tensor:
    """Plain causal attention. q [Z,L,h,e] → [Z,L,h,e]."""
    k, v = memory.keys.all.unsqueeze(1), memory.values.all.unsqueeze(1)
    if q.shape[1] == 1:  # a group's heads read its keys together
        return F.scaled_dot_product_attention(q, k, v)
    first = q.shape[1] == k.shape[2]  # then no mask: even an unused one allocates 2×L×L floats
    mask = None if first else causal_lower_right(q.shape[1], k.shape[2])
    output = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, is_causal=first, enable_gqa=True)
    return output.transpose(1, 2)
