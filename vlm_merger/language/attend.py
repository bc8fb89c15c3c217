"""Block-sparse attention at a cost of window + top_k × block for each query, besides one score for each block.

A far block's share of a query's attention is known before the block is read. So the queries are sorted by the blocks
that they chose, and each block meets its readers in one dense attention.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vlm_merger.language.memory import Memory
from vlm_merger.language.spec import AttentionSpec
from vlm_merger.model.ridge import solve_dtype

SPAN = 1024  # queries that are sorted together, and recomputed together in the backward pass
STRIP = 128  # queries whose windows are one product
GPU_STRIP = 512  # there, more launches would cost more than a longer strip's masked products
TILE = 32  # the most readers of a block in one attention
CPU_PIECE = 2**19  # elements of the queries that are gathered at a time


class Past(NamedTuple):
    """A `Memory` as it stands now."""

    keys: Tensor
    values: Tensor
    block_keys: Tensor
    block_biases: Tensor


def attend(q: Tensor, r: Tensor, memory: Memory, spec: AttentionSpec) -> Tensor:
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

    first, end = spec.far_blocks(start) * spec.block, start + q.shape[1]
    t, j = torch.arange(start, end, device=q.device).view(-1, 1, 1), torch.arange(first, end, device=q.device)
    far = ((t - spec.window + 1) // spec.block).clamp_min(0)
    z = scores(q, past.keys[:, first:end]).masked_fill_((j < far * spec.block) | (j > t), -torch.inf)
    within, (highest, place) = z.softmax(-1), z.max(-1, keepdim=True)
    log_z = highest - within.gather(-1, place).log()  # spares logsumexp's second exp
    near = (within.to(q.dtype).flatten(1, 2) @ past.values[:, first:end]).view_as(q)

    s, chosen = z[..., :0], t.new_empty(*q.shape[:2], 0)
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
