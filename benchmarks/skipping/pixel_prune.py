"""PixelPrune's rule as a control, written for SmolVLM from its paper.

A block is predicted by a neighbour, and dropped from the ViT and the LM if no pixel is off by more than a threshold.
The other blocks keep their positions.
"""

from dataclasses import replace
from itertools import product

import torch
from einops import rearrange
from torch import Tensor

from vlm_merger.data.encoding import TEXT, Encoded, Grid
from vlm_merger.evaluation.decoding import Decoder
from vlm_merger.model.plan import Plan, joined
from vlm_merger.model.smolvlm import to_tiles
from vlm_merger.model.smolvlm_connector import tile_tokens


def kept_in_tile(blocks: Tensor, threshold: int) -> Tensor:
    """blocks [h,w,values] → [h,w]. A dropped block is replaced by its prediction, so errors do not add up."""
    shown = blocks.short()
    kept = torch.ones(blocks.shape[:2], dtype=torch.bool)

    def matches(a: Tensor, b: Tensor) -> bool:
        return int((a - b).abs().max()) <= threshold

    for row, column in list(product(*map(range, kept.shape)))[1:]:
        left, upper, corner = shown[row, column - 1], shown[row - 1, column], shown[row - 1, column - 1]
        from_above = not column or (row and matches(corner, left) and not matches(corner, upper))
        predicted = upper if from_above else left
        if matches(shown[row, column], predicted):
            shown[row, column] = predicted
            kept[row, column] = False
    return kept


def pruned(prompt: Encoded, size: int, threshold: int) -> Encoded:
    plans = []
    for patches, (tiles, side, _) in zip(prompt.patches, prompt.grids, strict=True):
        blocks = rearrange(patches, "(t h i w j) p -> t h w (i j p)", t=tiles, h=side // size, i=size, j=size)
        kept = torch.stack([kept_in_tile(tile, threshold) for tile in blocks])
        dropped = ~kept.repeat_interleave(size, 1).repeat_interleave(size, 2)
        plans.append(Plan(dropped.flatten().long(), kept.flatten()))  # nothing stands in: an offset only marks a patch
    stays = prompt.types == TEXT
    stays[prompt.types != TEXT] = joined(plans).kept
    fields = {name: getattr(prompt, name)[..., stays] for name in ("input_ids", "supervised", "types", "positions")}
    return replace(prompt, **fields, plans=plans)


class PruningDecoder(Decoder):
    def encode_items(self, items: dict[Tensor, Grid], size: int, plans: dict[Tensor, Plan]) -> None:
        tower = self.model.tower
        for patches, (tiles, side, _) in items.items():
            pixels = to_tiles(self.preprocessing.pixels.normalised(patches), side, tower.patch_size).to(tower.device)
            whole = pixels.new_ones(tiles, side, side, dtype=torch.bool)
            features = tower.embeddings(pixel_values=pixels.to(tower.dtype), patch_attention_mask=whole)
            for tile, computed in zip(features, plans[patches].offsets.view(tiles, -1) == 0, strict=True):
                tile[computed] = tower.post_layernorm(tower.encoder(tile[None, computed]).last_hidden_state)[0]
            tokens = tile_tokens(self.model.mergers[0], features, size).flatten(0, 1)
            self.cached[patches] = tokens[None, plans[patches].kept]
