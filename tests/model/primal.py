"""TTR from its definition, in float64: a d×d solve, and a convolution written as loops."""

from itertools import product

import torch
import torch.nn.functional as F

from vlm_merger import build_compressor


def primal_solve(x, v, ridge):
    K = x / x.norm(dim=-1, keepdim=True).clamp_min(1e-6)
    return torch.linalg.solve(K.mT @ K + torch.diag(ridge), K.mT @ v.unsqueeze(-1)).squeeze(-1)


def coordinates(grids, size):
    """(image, frame, row, column) of each patch, in block order."""
    return [
        (image, frame, block_row * size + row, block_column * size + column)
        for image, (t, h, w) in enumerate(grids)
        for frame, block_row, block_column, row, column in product(*map(range, (t, h // size, w // size, size, size)))
    ]


def primal_ttr(x, grids, size, a, rho, conv=None):
    values = x
    if conv is not None:
        places = coordinates(grids, size)
        index = {place: number for number, place in enumerate(places)}
        padded, values = F.pad(x, (0, 0, 0, 1)), 0
        for down, right in product(range(3), repeat=2):
            neighbours = [index.get((i, f, r + down - 1, c + right - 1), len(x)) for i, f, r, c in places]
            values = values + padded[neighbours] * conv[:, 0, down, right]
    return primal_solve(x.view(-1, size**2, x.shape[1]), (values @ a).view(-1, size**2), 0.01 + F.softplus(rho))


def mixed_grids(size):
    """Images and videos, with a single block, a single row and a single column among them."""
    return [(t, h * size, w * size) for t, h, w in [(1, 2, 3), (3, 2, 2), (1, 1, 1), (1, 1, 4), (2, 3, 1)]]


def perturbed(kind, dim, size, **options):
    compressor = build_compressor(kind, dim, size, **options)
    for parameter in compressor.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return compressor


def errors_against_primal(compressor, x, grids):
    """Relative errors of the output and of every gradient."""
    inputs = [x.requires_grad_(), *compressor.parameters()]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    h, expected = compressor(x, torch.tensor(grids)), primal_ttr(exact[0], grids, compressor.size, *exact[1:])
    upstream = torch.randn(h.shape).to(h)
    found = [h, *torch.autograd.grad(h, inputs, upstream)]
    wanted = [expected, *torch.autograd.grad(expected, exact, upstream.cpu().double())]
    return [((a.cpu() - b).norm() / b.norm()).item() for a, b in zip(found, wanted, strict=True)]
