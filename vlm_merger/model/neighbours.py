"""Where each patch's 3×3 neighbours stand in a batch of mixed images and videos."""

import torch
import torch.nn.functional as F
from torch import Tensor


def neighbour_table(grid_thw: Tensor, size: int, patches: int) -> Tensor:
    """grid_thw [images,3] → [N,9]: the index of each patch's neighbours, row by row, or N outside its frame.

    Column 8 − k looks the opposite way from column k. Nothing is read back from the device.
    """
    index = torch.arange(patches, device=grid_thw.device)
    counts = grid_thw.prod(-1)
    ends = counts.cumsum(0)
    image = torch.searchsorted(ends, index, right=True)
    height, width = grid_thw[image, 1:].unsqueeze(-1).unbind(1)
    in_frame = (index - (ends - counts)[image]).unsqueeze(-1) % (height * width)
    band = size * width  # patches in a row of blocks

    step = torch.arange(-1, 2, device=grid_thw.device)
    row = in_frame // band * size + in_frame // size % size + step
    column = in_frame % band // size**2 * size + in_frame % size + step
    # A patch's index is a part from its row plus a part from its column; either is N beyond the border.
    from_row = index.unsqueeze(-1) - in_frame + row // size * band + row % size * size
    from_row = from_row.where((row >= 0) & (row < height), patches)
    from_column = (column // size * size**2 + column % size).where((column >= 0) & (column < width), patches)
    return (from_row.unsqueeze(2) + from_column.unsqueeze(1)).flatten(1).clamp_max(patches)


def own_table(patches: int, device: torch.device) -> Tensor:
    """[N,1]: the table of a 1×1 convolution."""
    return torch.arange(patches, device=device).unsqueeze(-1)


def depthwise_conv(x: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """x [N,d], weight [d,1,3,3], table [N,9] → [N,d]."""
    padded = F.pad(x, (0, 0, 0, 1))
    taps = weight.flatten(1).T
    return sum(padded.index_select(0, neighbours) * tap for neighbours, tap in zip(table.T, taps, strict=True))  # type: ignore[return-value]


def sum_taps(taps: Tensor, table: Tensor) -> Tensor:
    """taps [N,k], table [N,k] → v [N], with v_i = Σ_k taps[table[i,k], k]."""
    return F.pad(taps, (0, 0, 0, 1)).gather(0, table).sum(-1)


def spread_to_taps(grad_v: Tensor, table: Tensor) -> Tensor:
    """The gradient of `sum_taps`, [N] → [N,k]. Mirroring the table makes it a gather, which is deterministic."""
    return F.pad(grad_v, (0, 1))[table.flip(-1)]
