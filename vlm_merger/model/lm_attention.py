"""Block-sparse attention: the layer, its memory and its fast path.

A far block's share of a query's attention is known before the block is read. So the queries are sorted by the blocks
that they chose, and each block meets its readers in one dense attention.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from .lm_summaries import INITIAL_STD, AttentionSpec, build_summary, frequencies, rotate
from .ridge import solve_dtype

SPARE = 1.125  # how much room a growing tensor takes, as a multiple of what it needs
SPAN = 1024  # queries that are sorted together, and recomputed together in the backward pass
STRIP = 128  # queries whose windows are one product
GPU_STRIP = 512  # there, more launches would cost more than a longer strip's masked products
TILE = 32  # the most readers of a block in one attention
CPU_PIECE = 2**19  # elements of the queries that are gathered at a time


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
class AttentionMemory:
    """Z counts the KV groups of all B sequences, and h a group's heads."""

    keys: Growing = field(default_factory=Growing)  # [Z,N,e], rotated
    values: Growing = field(default_factory=Growing)  # [Z,N,e]
    block_keys: Growing = field(default_factory=Growing)  # κ [Z,C,e]
    block_biases: Growing = field(default_factory=Growing)  # [Z,C,h]
    pending: Tensor | None = None  # [B, N mod S, d]: the inputs of the unfinished block

    def select(self, sequences: list[int], groups: int) -> "AttentionMemory":
        """A copy with these of the B sequences, each of which has `groups` KV groups."""
        rows = [sequence * groups + group for sequence in sequences for group in range(groups)]
        grown = {name: part.select(rows) for name, part in vars(self).items() if isinstance(part, Growing)}
        return AttentionMemory(**grown, pending=None if self.pending is None else self.pending[sequences])


class Past(NamedTuple):
    """An `AttentionMemory` as it stands now."""

    keys: Tensor
    values: Tensor
    block_keys: Tensor
    block_biases: Tensor


def attend(q: Tensor, r: Tensor, memory: AttentionMemory, spec: AttentionSpec) -> Tensor:
    """Queries q and retrieval queries r [Z,L,h,e], of the last L tokens in `memory` → [Z,L,h,e]."""
    past = Past(memory.keys.all, memory.values.all, memory.block_keys.all, memory.block_biases.all)
    starts = range(memory.keys.length - q.shape[1], memory.keys.length, SPAN)
    if len(starts) == 1:
        return attend_span(q, r, starts[0], past, spec)
    outputs = [
        checkpoint(attend_span, *span, past, spec, use_reentrant=False, preserve_rng_state=False)
        for span in zip(q.split(SPAN, 1), r.split(SPAN, 1), starts, strict=True)
    ]
    return torch.cat(outputs, dim=1)


def attend_span(q: Tensor, r: Tensor, start: int, past: Past, spec: AttentionSpec) -> Tensor:
    blocks = spec.far_blocks(start + q.shape[1] - 1) if spec.retrieves and spec.top_k else 0
    size = min(STRIP if q.device.type == "cpu" else GPU_STRIP, 4 * spec.window)
    strips = zip(q.split(size, 1), r.split(size, 1), range(start, start + q.shape[1], size), strict=True)
    parts = zip(*(attend_strip(*strip, past, blocks, spec) for strip in strips), strict=True)
    output, chosen, shares = (torch.cat(part, dim=1) for part in parts)
    if blocks:
        k, v = (x[:, : blocks * spec.block].unflatten(1, (blocks, spec.block)) for x in (past.keys, past.values))
        output = output + read_blocks(q, k, v, chosen, shares)
    return output.to(q.dtype)


def attend_strip(
    q: Tensor, r: Tensor, start: int, past: Past, blocks: int, spec: AttentionSpec
) -> tuple[Tensor, Tensor, Tensor]:
    """The window's part of the output [Z,L,h,e], the chosen blocks [Z,L,K], and their shares [Z,L,K,h]."""

    def scores(queries: Tensor, keys: Tensor) -> Tensor:
        products = (queries * q.shape[-1] ** -0.5).flatten(1, 2) @ keys.mT
        return products.unflatten(1, q.shape[1:3]).to(solve_dtype(q))

    first = spec.far_blocks(start) * spec.block
    end = start + q.shape[1]
    t = torch.arange(start, end, device=q.device).view(-1, 1, 1)
    j = torch.arange(first, end, device=q.device)
    far = ((t - spec.window + 1) // spec.block).clamp_min(0)
    z = scores(q, past.keys[:, first:end]).masked_fill_((j < far * spec.block) | (j > t), -torch.inf)
    within = z.softmax(-1)
    highest, place = z.max(-1, keepdim=True)
    log_z = highest - within.gather(-1, place).log()  # spares logsumexp's second exp
    near = (within.to(q.dtype).flatten(1, 2) @ past.values[:, first:end]).view_as(q)

    s = z[..., :0]
    chosen = t.new_empty(*q.shape[:2], 0)
    if blocks:
        s = scores(r, past.block_keys[:, :blocks]).add_(past.block_biases[:, :blocks].mT.unsqueeze(1))
        s.masked_fill_(torch.arange(blocks, device=q.device) >= far, -torch.inf)
        chosen = choose(s.detach(), log_z.detach(), min(spec.top_k, blocks))
        s = s.gather(-1, chosen.unsqueeze(2).expand(-1, -1, q.shape[2], -1))
    shares = torch.cat([log_z, s, torch.full_like(log_z, 0 if spec.sink else -torch.inf)], dim=-1).softmax(-1)
    return near * shares[..., :1], chosen, shares[..., 1:-1].mT


def choose(s: Tensor, log_z: Tensor, count: int) -> Tensor:
    """s [Z,L,h,C], log_z [Z,L,h,1] → [Z,L,count]. A query with too few far blocks gets some whose score is −∞."""
    surprise = torch.cat([log_z, s], dim=-1).log_softmax(-1)[..., 1:].amax(2).abs().float()
    # topk promises nothing for ties. Floats from 0 up are ordered as their bits, and the index after them settles ties.
    ranks = surprise.view(torch.int32).long() << 32 | torch.arange(s.shape[-1], device=s.device)
    return ranks.topk(count, largest=False, sorted=False).indices


def tiles_of(wanted: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
    """wanted [P]: the block of each read → tiles [n,R] of reads, padded with P, and each tile's block [n]."""
    size = min(max(1, len(wanted) // blocks // 4), TILE)  # so that about an eighth is padding
    ordered, order = wanted.sort(stable=True)
    reads = ordered.bincount(minlength=blocks)
    tiles = (reads + size - 1) // size
    padding = tiles * size - reads
    block_of_tile = torch.repeat_interleave(tiles)
    table = order.new_full((len(block_of_tile) * size,), len(wanted))
    table[torch.arange(len(wanted), device=wanted.device) + (padding.cumsum(0) - padding)[ordered]] = order
    return table.view(-1, size), block_of_tile


def attend_inside(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q [n,1,R·h,e], k and v [n,1,S,e] → as q."""
    if q.device.type == "cpu" and q.dtype == torch.bfloat16:  # for so few keys, sdpa takes three times as long there
        return (q @ (k * q.shape[-1] ** -0.5).mT).softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v)


def read_blocks(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """q [Z,L,h,e], k and v [Z,C,S,e], chosen [Z,L,K], shares [Z,L,K,h] → Σ share × attention in the block, as q."""
    groups, blocks = k.shape[:2]
    offsets = blocks * torch.arange(groups, device=q.device).view(-1, 1, 1)
    tiles, block_of_tile = tiles_of((chosen + offsets).flatten(), groups * blocks)
    queries = q.flatten(0, 1)
    readers = (tiles // chosen.shape[-1]).clamp_max(len(queries) - 1)
    weights = F.pad(shares.flatten(0, 2), (0, 0, 0, 1))[tiles]  # padding weighs nothing

    output = torch.zeros_like(queries, dtype=shares.dtype)
    step = max(1, CPU_PIECE // (tiles.shape[1] * queries[0].numel())) if q.device.type == "cpu" else len(tiles)
    for who, weight, where in zip(readers.split(step), weights.split(step), block_of_tile.split(step), strict=True):
        asking = queries.index_select(0, who.flatten()).view(len(who), 1, -1, q.shape[-1])
        place = where // blocks, where % blocks
        found = attend_inside(asking, k[place].unsqueeze(1), v[place].unsqueeze(1))
        output.index_add_(0, who.flatten(), found.reshape(-1, *q.shape[2:]) * weight.flatten(0, 1).unsqueeze(-1))
    return output.view(q.shape)


class SparseAttention(nn.Module):
    """Inside, Z counts the KV groups of all B sequences, and h a group's heads."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__()
        self.spec = spec
        d = spec.width
        e = spec.head_width
        self.q_proj = nn.Linear(d, spec.heads * e, bias=False)
        self.o_proj = nn.Linear(spec.heads * e, d, bias=False)
        self.k_proj, self.v_proj = (nn.Linear(d, spec.kv_heads * e, bias=False) for _ in range(2))
        self.q_norm, self.k_norm = (nn.RMSNorm(e, eps=1e-6) for _ in range(2))
        if spec.retrieves:
            self.calibration_down = nn.Linear(d, spec.calibration_rank, bias=False)
            self.calibration_up = nn.Linear(spec.calibration_rank, spec.heads * e, bias=False)
            self.r_norm = nn.RMSNorm(e, eps=1e-6)
            self.summary = build_summary(spec)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=INITIAL_STD)

    def by_group(self, x: Tensor) -> Tensor:
        """[B,L,heads·e] → [Z,L,h,e]."""
        return x.unflatten(-1, (self.spec.kv_heads, -1, self.spec.head_width)).transpose(1, 2).flatten(0, 1)

    def keys_of(self, x: Tensor) -> Tensor:
        """[B,L,d] → [Z,L,e], not rotated."""
        return self.k_norm(self.by_group(self.k_proj(x)).squeeze(2))

    def take_in(self, x: Tensor, memory: AttentionMemory, shift: int = 0) -> tuple[Tensor, Tensor]:
        """Adds x [B,L,d] to `memory`, and returns its queries and retrieval queries, [Z,L,h,e] each."""
        positions = torch.arange(x.shape[1], device=x.device) + memory.keys.length + shift
        omega = frequencies(self.spec, x)
        projected = self.q_proj(x)
        memory.keys.append(rotate(self.keys_of(x), positions, omega))
        memory.values.append(self.by_group(self.v_proj(x)).squeeze(2))
        q = rotate(self.q_norm(self.by_group(projected)), positions, omega)
        if not self.spec.retrieves:
            return q, q
        calibrated = projected + self.calibration_up(self.calibration_down(x))
        r = rotate(self.r_norm(self.by_group(calibrated)), positions, omega)

        size = self.spec.block
        waiting = x if memory.pending is None else torch.cat([memory.pending, x], dim=1)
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

    def forward(self, x: Tensor, memory: AttentionMemory | None = None, shift: int = 0) -> Tensor:
        """x [B,L,d] → [B,L,d]. x follows what `memory` holds, and joins it. `shift` moves only the rotations."""
        memory = memory or AttentionMemory()
        q, r = self.take_in(x, memory, shift)
        output = attend_fully(q, memory) if self.spec.kind == "full" else attend(q, r, memory, self.spec)
        return self.o_proj(output.unflatten(0, (len(x), -1)).transpose(1, 2).flatten(2))


def attend_fully(q: Tensor, memory: AttentionMemory) -> Tensor:
    """Plain causal attention. q [Z,L,h,e] → [Z,L,h,e]."""
    k = memory.keys.all.unsqueeze(1)
    v = memory.values.all.unsqueeze(1)
    if q.shape[1] == 1:  # a group's heads read its keys together
        return F.scaled_dot_product_attention(q, k, v)
    first = q.shape[1] == k.shape[2]  # then no mask: even an unused one allocates 2×L×L floats
    mask = None if first else causal_lower_right(q.shape[1], k.shape[2])
    output = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, is_causal=first, enable_gqa=True)
    return output.transpose(1, 2)
