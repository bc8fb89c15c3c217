"""TTR as the paper writes it. Slow; the fast paths are tested against it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .ridge import MIN_NORM, full_precision, solve_dtype


def direct_ttr(x: Tensor, grid_thw: Tensor, size: int, a: Tensor, ridge: Tensor, conv: Tensor | None) -> Tensor:
    """x [N,d], grid_thw [images,3], a [d], ridge [d], conv [d,1,3,3] → [B,d]."""
    with full_precision(x.device):
        tokens, a, ridge = (tensor.to(solve_dtype(x)) for tensor in (x, a, ridge))
        values = tokens if conv is None else convolve_frames(tokens, grid_thw, size, conv.to(tokens.dtype))
        v = (values @ a).view(-1, size * size, 1)
        K = F.normalize(tokens, dim=-1, eps=MIN_NORM).view(-1, size * size, x.shape[-1])
        system = torch.eye(size * size, device=x.device) + (K / ridge) @ K.mT
        h = (K / ridge).mT @ torch.cholesky_solve(v, torch.linalg.cholesky(system))
        return h.squeeze(-1).to(x.dtype)


def convolve_frames(x: Tensor, grid_thw: Tensor, size: int, conv: Tensor) -> Tensor:
    """Depthwise 3×3 convolution over each whole frame, zero-padded. [N,d] → [N,d], both in block order."""
    d = x.shape[-1]
    results = []
    for patches, (t, h, w) in zip(x.split(grid_thw.prod(-1).tolist()), grid_thw.tolist(), strict=True):
        frames = patches.view(t, h // size, w // size, size, size, d).permute(0, 5, 1, 3, 2, 4).reshape(t, d, h, w)
        blocks = F.conv2d(frames, conv, padding=1, groups=d).view(t, d, h // size, size, w // size, size)
        results.append(blocks.permute(0, 2, 4, 3, 5, 1).reshape(-1, d))
    return torch.cat(results)
