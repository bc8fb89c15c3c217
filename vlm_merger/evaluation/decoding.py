"""Decoding in which the ViT sees each picture once, and a finished answer leaves its batch.

transformers' `generate` is the reference.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from inspect import signature

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_merger.data.encoding import TEXT, Encoded, Grid
from vlm_merger.families.family import Family
from vlm_merger.families.preprocessing import Preprocessing, left_padded
from vlm_merger.model.plan import Plan
from vlm_merger.model.sizing import count_tokens
from vlm_merger.model.vlm import VLM

PATCHES_AT_ONCE = 16_384  # for the ViT; a larger item goes alone


def likeliest(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


@dataclass
class Decoder:
    """Prompts about one picture must hold the very same tensor of patches, by which its tokens are found again."""

    model: VLM
    family: Family
    preprocessing: Preprocessing
    end: int
    cached: dict[Tensor, Tensor] = field(default_factory=dict, init=False)  # patches → their tokens [mergers,B,h]

    def encode_items(self, items: dict[Tensor, Grid], size: int, plans: dict[Tensor, Plan]) -> None:
        model, family = self.model, self.family
        grids = list(items.values())
        patches = self.preprocessing.pixels.normalised(torch.cat(list(items)).to(model.device))
        offsets = torch.cat([plans[item].offsets for item in items]) if plans else None
        if offsets is not None and offsets.any():
            features = family.planned(model, patches, grids, offsets.to(model.device))
        else:
            features = family.unmerged(model, patches, grids, size)
        tokens = torch.stack(family.merged(model.mergers, features, grids, size))
        for item, own in zip(items, tokens.split([count_tokens(grid, size) for grid in grids], dim=1), strict=True):
            self.cached[item] = own[:, plans[item].kept] if plans else own

    def visual_tokens(self, prompts: Sequence[Encoded]) -> list[Tensor]:
        """For each merger, those of all the prompts, [V,h]."""
        items = [item for prompt in prompts for item in zip(prompt.patches, prompt.grids, prompt.kinds, strict=True)]
        plans = {
            patches: plan for prompt in prompts for patches, plan in zip(prompt.patches, prompt.plans, strict=False)
        }
        for kind in dict.fromkeys(kind for _, _, kind in items):
            calls: list[dict[Tensor, Grid]] = []
            new = {patches: grid for patches, grid, own in items if own == kind and patches not in self.cached}
            for patches, grid in new.items():
                if not calls or sum(map(len, calls[-1])) + len(patches) > PATCHES_AT_ONCE:
                    calls.append({})
                calls[-1][patches] = grid
            for call in calls:
                self.encode_items(call, self.preprocessing.size_of(kind), plans)
        return list(torch.cat([self.cached[patches] for patches, _, _ in items], dim=1)) if items else []

    def write(self, prompts: Sequence[Encoded], limits: Sequence[int]) -> list[list[int]]:
        """Each greedy answer's tokens, with the end token unless the limit came first."""
        *_, answers = self.steps(prompts, limits)
        return answers

    @torch.inference_mode()
    def steps(
        self, prompts: Sequence[Encoded], limits: Sequence[int], choose: Callable[[Tensor], Tensor] = likeliest
    ) -> Iterator[list[list[int]]]:
        """The answers so far, after each token. `choose` takes logits [R,vocabulary] to tokens [R]."""
        lm, device = self.model.lm, self.model.device
        ids = left_padded([p.input_ids for p in prompts], self.preprocessing.tokenizer.pad_token_id).to(device)
        mask = left_padded([torch.ones_like(p.input_ids) for p in prompts]).to(device)
        visual = left_padded([p.types != TEXT for p in prompts]).to(device)
        positions = left_padded([p.positions.T for p in prompts]).permute(2, 0, 1).to(device)  # [axes,R,L]
        embeddings = lm.embed_tokens(ids)
        tokens = self.visual_tokens(prompts)
        if tokens:
            embeddings.masked_scatter_(visual.unsqueeze(-1), tokens[0])

        answers: list[list[int]] = [[] for _ in prompts]
        rows = list(range(len(prompts)))  # the prompts that are still in the batch
        deepstack = tokens[1:]
        cache = None
        cache_key = "cache" if "cache" in signature(lm.forward).parameters else "past_key_values"  # its older name
        while True:
            inputs = self.family.lm_inputs(ids, positions, visual, deepstack)
            output = lm(inputs_embeds=embeddings, attention_mask=mask, use_cache=True, **{cache_key: cache}, **inputs)
            chosen = choose(self.model.lm_head(output.last_hidden_state[:, -1]))
            for row, token in zip(rows, chosen.tolist(), strict=True):
                answers[row].append(token)
            yield answers
            left = [n for n, row in enumerate(rows) if answers[row][-1] != self.end and len(answers[row]) < limits[row]]
            if not left:
                return
            cache = output[cache_key]
            if len(left) < len(rows):
                rows = [rows[n] for n in left]
                kept = torch.tensor(left, device=device)
                cache.reorder_cache(kept)
                chosen, mask, positions = chosen[kept], mask[kept], positions[:, kept]
            ids = chosen.unsqueeze(1)
            embeddings = lm.embed_tokens(ids)
            mask = F.pad(mask, (0, 1), value=1)
            positions = (positions.amax(dim=(0, 2)) + 1).view(1, -1, 1).expand(len(positions), -1, -1)
            visual = torch.zeros_like(ids, dtype=torch.bool)
            deepstack = []
