"""Qwen's ViT with our mergers in the place of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from vlm_merger.families.vlm import Tower, features_of, keep_initial_values
from vlm_merger.model.merger import Merger, MergerSpec, build_mergers, merge


class PatchProjection(nn.Conv3d):
    """The kernel covers exactly one patch, so the convolution is a linear, which is several times faster."""

    def forward(self, patches: Tensor) -> Tensor:
        """[N,3,2,p,p] → [N,d]."""
        return F.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


class NoRotation(nn.Module):
    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The cosine and sine of zero, [N,1] each."""
        return x.new_ones(len(x), 1), x.new_zeros(len(x), 1)


class QwenTower(Tower):
    """It stands before a stock vision model among a class's bases."""

    decisive_settings = ("num_heads", "hidden_act", "deepstack_visual_indexes", "rope_parameters")

    def __init__(self, config: PreTrainedConfig, spec: MergerSpec, rope: bool = True) -> None:
        super().__init__(config)
        stock = self.patch_embed.proj
        self.patch_embed.proj = PatchProjection(stock.in_channels, stock.out_channels, stock.kernel_size, stock.stride)
        self.merger, *deepstack = build_mergers(spec, config)
        self.deepstack_merger_list = nn.ModuleList(deepstack)
        for name, child in list(self.named_children()):  # its name differs between transformers releases
            if not rope and type(child).__name__.endswith("RotaryEmbedding"):
                setattr(self, name, NoRotation())
        keep_initial_values(self.mergers)

    @property
    def mergers(self) -> list[Merger]:
        return [self.merger, *self.deepstack_merger_list]  # type: ignore[list-item]

    def unmerged(self, hidden_states: Tensor, grid_thw: Tensor, size: int | None = None, **kwargs: Any) -> ModelOutput:
        """The ViT alone: as `forward`, but the features are the mergers' inputs, [N,d]."""
        if size and size != self.spatial_merge_size:  # the stock loop would number the patches by its own size
            kwargs["position_ids"] = get_vision_position_ids(grid_thw, size)
            kwargs["interp_indices"], kwargs["interp_weights"] = get_vision_interpolation_indices_and_weights(
                grid_thw, self.num_grid_per_side, self.interpolation_mode, self.interpolation_align_corners, size
            )
        return super(Tower, self).forward(hidden_states, grid_thw, return_dict=True, **kwargs)

    def forward(
        self,
        hidden_states: Tensor,
        grid_thw: Tensor,
        mergers: Sequence[nn.Module] | None = None,
        elastic: tuple[Tensor, int] | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Patches [N, 3·2·p²], grid_thw [images,3] → `pooler_output` and each of `deepstack_features`, [B,out].

        `mergers` take the place of its own. `elastic` is the grids and block size to use in the place of the usual.
        """
        kwargs.pop("return_dict", None)
        grid_thw, size = elastic or (grid_thw, None)
        output = self.unmerged(hidden_states, grid_thw, size=size, **kwargs)
        grid_thw = grid_thw.to(output.pooler_output.device)
        output.pooler_output, *deepstack = merge(mergers or self.mergers, features_of(output), grid_thw, size)
        if deepstack:
            output.deepstack_features = deepstack
        return output

    @contextmanager
    def at(self, size: int) -> Iterator[None]:
        """Changes the usual block size meanwhile, for every thread. `elastic` does so for one call."""

        def resize(size: int) -> None:
            self.spatial_merge_size = self.config.spatial_merge_size = size
            for merger in self.mergers:
                merger.size = size
                if getattr(merger.compressor, "elastic", False):
                    merger.compressor.size = size  # type: ignore[assignment]

        usual = self.spatial_merge_size
        resize(size)
        try:
            yield
        finally:
            resize(usual)
