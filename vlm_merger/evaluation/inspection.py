"""The weight α that TTR gives each patch, and what it has to do with repeated content."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_merger.checkpoints.loading import ModelSource, merger_name
from vlm_merger.data.encoding import Grid
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import Sample
from vlm_merger.evaluation.answering import Picture, question_about
from vlm_merger.evaluation.scoring import evaluation_split
from vlm_merger.model.errors import UserError
from vlm_merger.model.merger import Merger
from vlm_merger.model.ridge import patch_weights
from vlm_merger.model.sizing import spread
from vlm_merger.model.ttr import TTR

FORMAT_VERSION = 1
BLANK_TOLERANCE = 4  # levels of 255, for the noise of compression and resizing


class PatchWeights(NamedTuple):
    """One merger's view of some blocks. All are [B,T]."""

    alpha: Tensor
    alone: Tensor  # the α that a patch would get as the only one of its block
    likeness: Tensor  # its mean cosine with the others of its block

    @property
    def redundancy(self) -> Tensor:
        """[B]: the mean cosine between a block's patches."""
        return self.likeness.mean(-1)

    @property
    def relative(self) -> Tensor:
        """α over its block's mean |α|. The norm after TTR takes away a block's scale, so only this reaches the LM."""
        return self.alpha / self.alpha.abs().mean(-1, keepdim=True).clamp_min(1e-30)


@dataclass
class Inspected:
    picture: Tensor  # [H,W,3] uint8, as the model sees it
    grid: Grid
    blank: Tensor  # [B,T]: patches that hold nothing but the picture's commonest colour
    mergers: dict[str, PatchWeights]
    frame: int = 0  # which of the grid's frames or tiles `picture` is


def weigh(ttr: TTR, x: Tensor, grid_thw: Tensor) -> PatchWeights:
    """x [N,d]: the compressor's input."""
    v = ttr.targets(x, ttr.shared_inputs(grid_thw, len(x))["table"])
    ridge = ttr.ridge(x)
    blocks = x.view(*v.shape, -1)
    alpha = patch_weights(blocks, v, ridge, ttr.unit_keys)[0]
    alone = patch_weights(x.unsqueeze(1), v.view(-1, 1), ridge, ttr.unit_keys)[0].view_as(alpha)
    unit = F.normalize(blocks.float(), dim=-1)
    cosines = unit @ unit.mT
    likeness = (cosines.sum(-1) - cosines.diagonal(dim1=1, dim2=2)) / (v.shape[1] - 1)
    return PatchWeights(*(tensor.float().cpu() for tensor in (alpha, alone, likeness)))


def blank_patches(patches: Tensor) -> Tensor:
    """uint8 [N,P] → [N]."""
    colours = patches.unflatten(1, (3, -1)).int()
    commonest = (colours * torch.tensor([[65536], [256], [1]])).sum(1).flatten().bincount().argmax()
    background = torch.stack([commonest // 65536, commonest // 256 % 256, commonest % 256]).view(3, 1)
    return (colours - background).abs().flatten(1).amax(1) <= BLANK_TOLERANCE


def samples_of(
    images: Sequence[Picture], videos: Sequence[str], data: str | None, limit: int
) -> list[tuple[Sample, Reader]]:
    """The media as one sample, or up to `limit` rows from all over a prepared set."""
    if data is None:
        return [(question_about("", images, videos), Reader())]
    store = evaluation_split(data)
    rows = [store[position] for position in spread(len(store), min(len(store), limit))]
    if not any(row.sample.media for row in rows):
        raise UserError(f"These rows of {data} have no pictures or videos.")
    return [(row.sample, Reader(row.roots)) for row in rows]


class Inspector:
    def __init__(self, source: ModelSource, **resolution: Any) -> None:
        self.name = merger_name(source.config)
        if source.config.spec.kind not in ("ttr", "ttr_conv"):
            why = "Only ttr and ttr_conv give a patch one weight α."
            raise UserError(f"{source.name} has the merger {self.name}. {why}")
        self.preprocessing = source.preprocessing.at(**resolution)
        self.encoder = self.preprocessing.encoder()
        self.family = source.family
        self.model = source.load().eval()
        for part in (self.model.tower, *self.model.mergers):
            part.to("cuda" if torch.cuda.is_available() else "cpu", torch.float32)
        self.merger_names = [f"main (block {source.shapes.vision.depth - 1})"]
        self.merger_names += [f"DeepStack (block {n})" for n in self.family.deepstack_layers(source.config)]

    def inspect(self, samples: Sequence[tuple[Sample, Reader]]) -> list[Inspected]:
        encoded = (self.encoder.encode(self.encoder.layout(sample), reader) for sample, reader in samples)
        return [self.inspect_item(*item) for one in encoded for item in zip(one.patches, one.grids, strict=True)]

    @torch.inference_mode()
    def inspect_item(self, patches: Tensor, grid: Grid) -> Inspected:
        family, size = self.family, self.encoder.size
        device = self.model.tower.device
        pixels = self.preprocessing.pixels.normalised(patches.to(device))
        features = family.unmerged(self.model, pixels, [grid], size)
        blank, (merged_grid,) = family.in_blocks(blank_patches(patches).float().unsqueeze(1), [grid], size)
        grid_thw = torch.tensor([merged_grid], device=device)
        weights = {}
        for name, merger, x in zip(self.merger_names, self.model.mergers, features, strict=True):
            assert isinstance(merger, Merger) and isinstance(merger.compressor, TTR)
            weights[name] = weigh(merger.compressor, merger.normed(family.in_blocks(x, [grid], size)[0]), grid_thw)
        frame, picture = self.encoder.overview(patches, grid)
        return Inspected(picture, merged_grid, blank.view(-1, size**2) > 0.999, weights, frame)


def correlation_within_blocks(a: Tensor, b: Tensor) -> float:
    """[B,T] each → Spearman's coefficient inside a block, as the mean over blocks."""
    a, b = ((x.unsqueeze(-1) - x.unsqueeze(-2)).sign().sum(-1) for x in (a, b))  # centred ranks, which ties share
    return F.cosine_similarity(a, b, dim=-1).mean().item()


def is_mixed(blank: Tensor) -> Tensor:
    """[B,T] → [B]: whether a block has both blank patches and others."""
    return blank.any(-1) & ~blank.all(-1)


def blank_weight(weights: Tensor, blank: Tensor) -> float | None:
    """In mixed blocks, a blank patch's mean |weight| over the other patches': the median over those blocks."""
    size = weights.abs()
    ratios = ((size * blank).sum(-1) / blank.sum(-1)) / ((size * ~blank).sum(-1) / (~blank).sum(-1))
    median = ratios[is_mixed(blank)].median()  # of no block, it is NaN
    return median.item() if median.isfinite() else None


def measure(pictures: Sequence[Inspected]) -> dict[str, Any]:
    """docs/inspecting.md defines each figure."""
    blank = torch.cat([picture.blank for picture in pictures])
    figures = {}
    for name in pictures[0].mergers:
        parts = [picture.mergers[name] for picture in pictures]
        weights = PatchWeights(*map(torch.cat, zip(*parts, strict=True)))
        figures[name] = {
            "redundancy": weights.redundancy.mean().item(),
            "kept": (weights.alpha.sum(-1).abs() / weights.alone.sum(-1).abs().clamp_min(1e-30)).median().item(),
            "against_target": (weights.alpha * weights.alone < 0).float().mean().item(),
            "correlation": correlation_within_blocks(weights.likeness, weights.alpha.abs()),
            "correlation_alone": correlation_within_blocks(weights.likeness, weights.alone.abs()),
            "blank_weight": blank_weight(weights.alpha, blank),
            "blank_weight_alone": blank_weight(weights.alone, blank),
        }
    counts = {"pictures": len(pictures), "blocks": len(blank), "mixed_blocks": int(is_mixed(blank).sum())}
    return {"format_version": FORMAT_VERSION, **counts, "mergers": figures}
