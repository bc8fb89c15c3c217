"""The model as training runs it: a pack in, its loss out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from vlm_merger.data.encoding import Grid, in_blocks_of
from vlm_merger.engine.loss import HeadLoss, recompute
from vlm_merger.families import family_of
from vlm_merger.families.family import Segments
from vlm_merger.families.preprocessing import Pixels
from vlm_merger.model.vlm import VLM
from vlm_merger.training import attention
from vlm_merger.training.layers import Needed, Routing, Shortcuts, recompute_routed
from vlm_merger.training.packs import Pack


class PackedModel(nn.Module):
    """Takes over `vlm`, which then runs only through this."""

    def __init__(
        self,
        vlm: VLM,
        pixels: Pixels,
        backend: str = "sdpa",
        teacher: nn.ModuleList | None = None,
        router_loss: float | None = None,
    ) -> None:
        super().__init__()
        self.vlm = vlm
        self.pixels = pixels
        self.backend = backend
        self.teacher = teacher  # its mergers
        self.family = family_of(vlm.config.model_type)
        self.head_loss = HeadLoss(vlm.lm_head)
        self.recomputed_layers = 0  # the LM's first layers, which keep only their input
        self.family.take_packs(vlm, attention.NAME)
        routers = [self.family.router_of(layer) for layer in vlm.lm.layers]
        self.routed = any(routers)
        self.shortcuts = Shortcuts(vlm.lm.layers) if self.family.packs and not self.routed else None
        self.frozen_lm = not any(p.requires_grad for part in (vlm.lm, vlm.lm_head) for p in part.parameters())
        own_weight = getattr(vlm.config.text_config, "router_aux_loss_coef", 0.0)
        self.router_loss = own_weight if router_loss is None else router_loss
        for number, (layer, router) in enumerate(zip(vlm.lm.layers, routers, strict=True)):

            def wanted(number: int = number) -> bool:
                return number < self.recomputed_layers

            if router:
                recompute_routed(layer, router, wanted)
            else:
                recompute(layer, wanted)
        for block in self.family.tower_blocks(vlm):
            if any(parameter.requires_grad for parameter in block.parameters()):
                recompute(block, lambda: True)

    def vit_hints(self, grids: Sequence[Grid]) -> dict[str, Any]:
        frames = [h * w for t, h, w in grids for _ in range(t)]
        return self.family.tower_hints(Segments.of(frames, self.backend, self.vlm.device))

    def in_rows(self, x: Tensor, pack: Pack) -> Tensor:
        """[L,...] → [rows,length,...]: one row, or a row for each sample where the LM cannot take packs.

        Those are padded on the right, which a causal model does not see.
        """
        return x.unsqueeze(0) if self.family.packs else pad_sequence(list(x.split(pack.lengths)), batch_first=True)

    def features(self, patches: Tensor, grids: Sequence[Grid], size: int) -> list[Tensor]:
        """uint8 [N,P] → the ViT's features for each merger, [N,d]."""
        return self.family.unmerged(self.vlm, self.pixels.normalised(patches), grids, size, **self.vit_hints(grids))

    def features_of(self, pack: Pack) -> list[Tensor]:
        """A plan takes its own way even if it skips nothing, so that all ranks run the same modules."""
        if pack.offsets is None:
            return self.features(pack.patches, pack.grids, pack.size)
        return self.family.planned(self.vlm, self.pixels.normalised(pack.patches), pack.grids, pack.offsets)

    def teachers_features(self, pack: Pack, seen: Pack, students: list[Tensor]) -> list[Tensor]:
        """`seen` is the teacher's pack. The ViT runs only for the media that it sees otherwise than the student."""
        if not any(seen.shared):
            return self.features_of(seen)
        own_grids = [grid for grid, shared in zip(seen.grids, seen.shared, strict=True) if not shared]
        own = by_item(self.features(seen.patches, own_grids, seen.size), own_grids) if own_grids else iter(())
        students_order = self.family.patch_order(pack.size)
        teachers_order = self.family.patch_order(seen.size)
        items = [
            in_blocks_of(item, grid, students_order, teachers_order) if shared else next(own)
            for item, grid, shared in zip(by_item(students, pack.grids), pack.grids, seen.shared, strict=True)
        ]
        return list(torch.cat(items, dim=1))

    def hidden_states(
        self,
        pack: Pack,
        mergers: Sequence[nn.Module] | None = None,
        routing: Routing | None = None,
        features: list[Tensor] | None = None,
        needed: Needed | None = None,
    ) -> Tensor:
        """[L,h], with other mergers than the model's if given. Only the rows that are `needed` mean anything."""
        vlm, family = self.vlm, self.family
        features = features or self.features_of(pack)
        tokens = family.merged(mergers or vlm.mergers, features, pack.grids, pack.size)
        merged, *deepstack = tokens if pack.kept is None else [own[pack.kept] for own in tokens]
        embeddings = vlm.lm.embed_tokens(pack.input_ids).masked_scatter(pack.visual.unsqueeze(-1), merged)
        ids, positions, visual = (self.in_rows(x, pack) for x in (pack.input_ids, pack.positions.T, pack.visual))
        inputs = family.lm_inputs(ids, positions.permute(2, 0, 1), visual, deepstack)
        if family.packs:
            inputs["segments"] = Segments.of(pack.lengths, self.backend, ids.device)
        if self.shortcuts:
            inputs["needed"] = needed or Needed()
        if self.routed:
            inputs["routing"] = routing or self.new_routing(pack)
        rows = vlm.lm(inputs_embeds=self.in_rows(embeddings, pack), use_cache=False, **inputs).last_hidden_state
        return rows.squeeze(0) if family.packs else rows[self.in_rows(torch.ones_like(pack.visual), pack)]

    def new_routing(self, pack: Pack) -> Routing:
        return Routing(self.in_rows(owners_of(pack), pack).flatten(0, 1).T)

    def predictions(self, pack: Pack, features: list[Tensor], **options: Any) -> Tensor:
        """[S,h]: the hidden states before the supervised tokens."""
        needed = Needed(len(pack.input_ids), pack.predicting, pack.seeing if self.frozen_lm else None)
        return self.hidden_states(pack, features=features, needed=needed, **options).index_select(0, pack.predicting)

    def forward(self, pack: Pack, scale: float = 1.0) -> Tensor:
        """`scale` × the loss summed over the supervised tokens. The routers' loss counts in training only."""
        features = self.features_of(pack)
        targets = pack.targets
        if pack.teacher:
            with torch.no_grad(), without_lora(self.vlm):
                teachers = self.teachers_features(pack, pack.teacher, features)
                targets = self.predictions(pack.teacher, teachers, mergers=list(self.teacher or ()))
        routing = self.new_routing(pack) if self.routed and self.training else None
        hidden = self.predictions(pack, features, routing=routing)
        loss = self.head_loss(hidden, targets, scale, pack.seeing_targets if self.frozen_lm else None)
        if routing:
            supervised = owners_of(pack)[pack.predicting].sum(0)
            loss = loss + scale * self.router_loss * (routing.losses() * supervised).sum()
        return loss


def owners_of(pack: Pack) -> Tensor:
    """[L,samples] float32: 1 where the token belongs to the sample."""
    lengths = torch.tensor(pack.lengths, device=pack.input_ids.device)
    return torch.eye(len(lengths), device=lengths.device).repeat_interleave(lengths, 0, output_size=len(pack.visual))


def by_item(features: list[Tensor], grids: Sequence[Grid]) -> Iterator[Tensor]:
    """Each merger's [N,d] → each media item's [mergers,n,d]."""
    return iter(torch.stack(features).split([t * h * w for t, h, w in grids], dim=1))


@contextmanager
def without_lora(vlm: nn.Module) -> Iterator[None]:
    """The adapters still run, times zero, so that ZeRO sees the same modules and the same trainable weights."""
    adapted: list[Any] = [module for module in vlm.modules() if hasattr(module, "lora_A")]
    for module in adapted:
        module.set_scale("default", 0)
    try:
        yield
    finally:
        for module in adapted:
            module.set_scale("default", 1)
