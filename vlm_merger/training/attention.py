"""Attention inside each segment of a pack: a sample in the LM, a frame in the ViT. No L×L mask is built."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from vlm_merger.families.family import Segments
from vlm_merger.model.errors import UserError

NAME = "vlm_merger_segments"  # transformers would treat a name with "flash" in it specially


# Each back end: q [L,H,e], k and v [L,G,e] → [L,H,e].


def by_runs(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Neighbouring segments of one length, such as a video's frames, go as one batch."""

    def backend(q: Tensor, k: Tensor, v: Tensor, segments: Segments, causal: bool, scale: float) -> Tensor:
        runs = [(len(list(run)), length) for length, run in groupby(segments.lengths)]
        pieces = zip(runs, *(x.split([count * length for count, length in runs]) for x in (q, k, v)), strict=True)
        results = [
            attend(*(x.unflatten(0, shape).transpose(1, 2) for x in qkv), causal, scale) for shape, *qkv in pieces
        ]
        return torch.cat([result.transpose(1, 2).flatten(0, 1) for result in results])

    return backend


def same_heads(q: Tensor, x: Tensor) -> Tensor:
    return x if q.shape[1] == x.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    if q.is_cuda:  # in float32 its only kernel for grouped heads would build the whole score matrix
        k, v = same_heads(q, k), same_heads(q, v)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


def eager(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    scores = (q * scale) @ same_heads(q, k).mT
    if causal:
        scores = scores + torch.full(scores.shape[-2:], -torch.inf, dtype=q.dtype, device=q.device).triu(1)
    return scores.softmax(-1) @ same_heads(q, v)


def varlen(q: Tensor, k: Tensor, v: Tensor, segments: Segments, causal: bool, scale: float) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    starts, longest = segments.starts, max(segments.lengths)
    k, v = same_heads(q, k), same_heads(q, v)  # torch 2.11 has no enable_gqa here
    # With no window at all, torch may choose cuDNN, which builds a plan for every new shape. This one hides nothing.
    window = (-1, 0) if causal else (longest, longest)
    return varlen_attn(q, k, v, starts, starts, longest, longest, scale=scale, window_size=window)  # type: ignore[return-value]


def flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, causal: bool, scale: float) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    starts, longest = segments.starts, max(segments.lengths)
    return flash_attn_varlen_func(q, k, v, starts, starts, longest, longest, softmax_scale=scale, causal=causal)


BACKENDS: dict[str, Callable[..., Tensor]] = {
    "sdpa": by_runs(sdpa),
    "eager": by_runs(eager),
    "varlen": varlen,
    "flash": flash,
}


def attend(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: None,
    *,
    segments: Segments,
    scaling: float,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """transformers' interface: [1,heads,L,e] → [1,L,heads,e]."""
    if kwargs.get("dropout"):
        raise UserError("Attention dropout is not supported. Set attention_dropout to 0 in the model's config.")
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    return BACKENDS[segments.backend](q, k, v, segments, bool(module.is_causal), scaling).unsqueeze(0), None


AttentionInterface.register(NAME, attend)


def has_flash() -> bool:
    """FlashAttention 4 installs under the same name without this function, and a build for another torch fails."""
    try:
        from flash_attn import flash_attn_varlen_func  # noqa: F401
    except ImportError:
        return False
    return True


def choose_backend(wanted: str, device: torch.device, dtype: torch.dtype) -> str:
    fused = device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)
    if wanted == "auto":
        wanted = "sdpa" if not fused else "flash" if has_flash() else "varlen"
    if wanted in ("varlen", "flash"):
        if not fused:
            raise UserError(f"attention={wanted} needs bfloat16 on an Ampere or later GPU. Use attention=sdpa.")
        if wanted == "flash" and not has_flash():
            raise UserError(
                "attention=flash needs version 2 of flash-attn: pip install --no-build-isolation 'flash-attn<3'. "
                "attention=varlen needs nothing more."
            )
        require_agreement(wanted, device, dtype)
    return wanted


def require_agreement(backend: str, device: torch.device, dtype: torch.dtype) -> None:
    """A kernel that let samples see each other would spoil a run without a sign, so it is tried before step 1."""
    segments, generator = Segments.of([5, 130, 33], backend, device), torch.Generator().manual_seed(0)
    q, k, v, grad = (torch.randn(168, heads, 64, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    for causal in (True, False):
        outputs = [BACKENDS[name](*inputs, segments, causal, 0.125) for name in (backend, "eager")]
        found, expected = ([output, *torch.autograd.grad(output, inputs, grad)] for output in outputs)
        if not all((a - b).norm() < 0.05 * b.norm() for a, b in zip(found, expected, strict=True)):
            raise UserError(f"attention={backend} disagrees with plain attention on this machine. Use attention=sdpa.")
