"""Block-sparse attention with dense masks, as the paper writes it. The fast path is tested against it."""

import torch
from torch import Tensor

from vlm_merger.model.lm_attention import AttentionMemory
from vlm_merger.model.lm_summaries import AttentionSpec
from vlm_merger.model.ridge import solve_dtype

NEVER = -torch.inf


def selection(s: Tensor, log_z: Tensor, eligible: Tensor, top_k: int) -> Tensor:
    """Scores s [Z,L,h,C], the window's log Z [Z,L,h,1], eligible [L,1,C] → [Z,L,1,C], true for the blocks read."""
    log_p = torch.cat([log_z, s.where(eligible, NEVER)], dim=-1).log_softmax(-1)[..., 1:]
    ranks = log_p.amax(2, keepdim=True).argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return (ranks < top_k) & eligible


def token_weights(z: Tensor, s: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    """For the last L of N tokens: z [Z,L,h,N], s [Z,L,h,C] → each token's weight [Z,L,h,N], and the sink's [Z,L,h]."""
    (length, _, tokens), blocks = z.shape[1:], s.shape[-1]
    j = torch.arange(tokens, device=z.device)
    t = j[-length:].view(-1, 1, 1)
    far = torch.tensor([spec.far_blocks(position) for position in range(tokens - length, tokens)]).to(t).view_as(t)
    near = z.where((far * spec.block <= j) & (j <= t), NEVER)
    read = selection(s.detach(), near.detach().logsumexp(-1, keepdim=True), j[:blocks] < far, spec.top_k)

    sink = torch.full_like(z[..., :1], 0 if spec.sink else NEVER)
    shares = torch.cat([near, s.where(read, NEVER), sink], dim=-1).softmax(-1)
    of_window, of_blocks, of_sink = shares.split([tokens, blocks, 1], dim=-1)
    within = z[..., : blocks * spec.block].unflatten(-1, (blocks, spec.block)).softmax(-1)
    of_far = (of_blocks.unsqueeze(-1) * within).flatten(-2)
    return of_window + torch.nn.functional.pad(of_far, (0, tokens - blocks * spec.block)), of_sink.squeeze(-1)


def scores(q: Tensor, r: Tensor, memory: AttentionMemory) -> tuple[Tensor, Tensor]:
    """q, r [Z,L,h,e] → z [Z,L,h,N] and s [Z,L,h,C]."""

    def product(queries: Tensor, keys: Tensor) -> Tensor:
        return torch.einsum("zlhe,zne->zlhn", queries, keys).to(solve_dtype(q)) / q.shape[-1] ** 0.5

    z = product(q, memory.keys.all)
    if not memory.block_keys.length:
        return z, z[..., :0]
    return z, product(r, memory.block_keys.all) + memory.block_biases.all.mT.unsqueeze(1)


def attend_densely(q: Tensor, r: Tensor, memory: AttentionMemory, spec: AttentionSpec) -> Tensor:
    """As `attend`."""
    weights, _ = token_weights(*scores(q, r, memory), spec)
    return weights.to(q.dtype) @ memory.values.all.unsqueeze(1)
