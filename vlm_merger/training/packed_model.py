"""The model as training runs it: a pack in, its loss out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vlm_merger.checkpoints.preprocessing import Pixels
from vlm_merger.costs import Grid
from vlm_merger.data.encoding import normalise
from vlm_merger.training import attention
from vlm_merger.training.attention import Segments
from vlm_merger.training.loss import HeadLoss
from vlm_merger.training.packs import Pack
from vlm_merger.training.teacher import without_lora


class PackedModel(nn.Module):
    """Takes over `vlm`, which then runs only through this."""

    def __init__(self, vlm: Any, pixels: Pixels, backend: str = "sdpa", teacher: nn.ModuleList | None = None) -> None:
        super().__init__()
        self.vlm, self.pixels, self.backend = vlm, pixels, backend
        self.teacher = teacher  # its mergers
        self.head_loss = HeadLoss(vlm.lm_head)
        self.recomputed_layers = 0  # the LM's first layers, which keep only their input
        tower, language = vlm.model.visual, vlm.model.language_model
        tower.config._attn_implementation = language.config._attn_implementation = attention.NAME
        for number, layer in enumerate(language.layers):
            recompute(layer, lambda number=number: number < self.recomputed_layers)  # type: ignore[misc]
        for block in tower.blocks:
            if any(parameter.requires_grad for parameter in block.parameters()):
                recompute(block, lambda: True)

    def vit_hints(self, grids: Sequence[Grid]) -> dict[str, Any]:
        """The stock ViT would call attention once a frame. Told of one long frame, it leaves that to us."""
        frames = [h * w for t, h, w in grids for _ in range(t)]
        segments = Segments.of(frames, self.backend, self.vlm.device)
        return {"cu_seqlens": torch.tensor([0, sum(frames)]), "segments": segments}

    def hidden_states(self, pack: Pack, mergers: Any = None) -> Tensor:
        """[L,h], with other mergers than the model's if given."""
        tower, language, device = self.vlm.model.visual, self.vlm.model.language_model, pack.input_ids.device
        pixels = normalise(pack.patches, self.pixels.mean, self.pixels.std)
        with tower.at(pack.size):
            seen = tower(pixels, torch.tensor(pack.grids, device=device), mergers, **self.vit_hints(pack.grids))
        embeddings = language.embed_tokens(pack.input_ids).masked_scatter(pack.visual.unsqueeze(-1), seen.pooler_output)
        return language(
            inputs_embeds=embeddings.unsqueeze(0),
            position_ids=pack.positions.unsqueeze(1),
            visual_pos_masks=pack.visual.unsqueeze(0),
            deepstack_visual_embeds=seen.deepstack_features,
            use_cache=False,
            segments=Segments.of(pack.lengths, self.backend, device),
        ).last_hidden_state.squeeze(0)

    def forward(self, pack: Pack, scale: float = 1.0) -> Tensor:
        """`scale` × the loss summed over the supervised tokens."""
        targets = pack.targets
        if pack.teacher:
            with torch.no_grad(), without_lora(self.vlm):
                targets = self.hidden_states(pack.teacher, self.teacher).index_select(0, pack.teacher.predicting)
        return self.head_loss(self.hidden_states(pack).index_select(0, pack.predicting), targets, scale)


def recompute(layer: nn.Module, wanted: Callable[[], bool]) -> None:
    forward = layer.forward

    def maybe_checkpointed(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if wanted() and torch.is_grad_enabled():
            # Reentrant, since ZeRO-3 empties the weights that the other kind compares when it recomputes.
            # This kind gives the layer's weights no gradient unless its input wants one.
            hidden = hidden if hidden.requires_grad else hidden.detach().requires_grad_()
            return checkpoint(lambda x: forward(x, *args, **kwargs), hidden, use_reentrant=True)
        return forward(hidden, *args, **kwargs)

    layer.forward = maybe_checkpointed
