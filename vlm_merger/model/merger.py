"""A merger is a compressor plus a two-layer projector."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from .compressors import build_compressor

ProjectorInit = Literal["torch", "fan_in"]


@dataclass(frozen=True)
class MergerSpec:
    """Left unset, the projector is as wide as its input, and starts as its compressor says, or else as `torch`."""

    kind: str = "mlp"
    projector_width: int | None = None
    projector_init: ProjectorInit | None = None
    options: dict[str, Any] = field(default_factory=dict)
    sizes: Sequence[int] | None = None  # the block sizes that its weights serve; every first norm then spans one patch

    @property
    def elastic_sizes(self) -> Sequence[int]:
        """Empty for a model of one size."""
        return self.sizes if self.sizes and len(self.sizes) > 1 else ()


class FanInLinear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.in_features**-0.5)
        nn.init.zeros_(self.bias)


class Merger(nn.Module):
    """Tensor names are stock Qwen3-VL's, so `mlp` loads its weights and the stock class refuses the others' shapes."""

    def __init__(self, spec: MergerSpec, dim: int, size: int, out_dim: int, deepstack: bool) -> None:
        super().__init__()
        self.pooled = spec.kind != "mlp"
        self.norm_width = dim * size * size if deepstack and not spec.sizes else dim
        if self.pooled:
            self.input_norm = nn.LayerNorm(self.norm_width, eps=1e-6)
        self.compressor = build_compressor(spec.kind, dim, size, **spec.options)
        width = getattr(self.compressor, "out_dim", dim)
        self.norm = nn.LayerNorm(width if self.pooled else self.norm_width, eps=1e-6)

        init = spec.projector_init or getattr(self.compressor, "projector_init", "torch")
        linear = {"torch": nn.Linear, "fan_in": FanInLinear}[init]
        self.linear_fc1 = linear(width, spec.projector_width or width)
        self.act_fn = nn.GELU()
        self.linear_fc2 = linear(spec.projector_width or width, out_dim)

    @property
    def first_norm(self) -> nn.LayerNorm:
        return self.input_norm if self.pooled else self.norm

    def normed(self, x: Tensor) -> Tensor:
        """x [N,d] → the compressor's input [N,d]."""
        return self.first_norm(x.reshape(-1, self.norm_width)).view_as(x)

    def forward(self, x: Tensor, grid_thw: Tensor | None = None, **shared: Tensor) -> Tensor:
        """x [N,d], grid_thw [images,3] → [B,out].

        The stock ViT loop calls this without a grid. It gets x back, and `Tower` merges afterwards.
        """
        if grid_thw is None:
            return x
        x = self.compressor(self.normed(x), grid_thw, **shared)
        if self.pooled:
            x = self.norm(x)
        return self.linear_fc2(self.act_fn(self.linear_fc1(x)))


def build_mergers(spec: MergerSpec, vision: Any) -> list[Merger]:
    """The main merger, then one for each DeepStack layer of a Qwen3-VL vision config."""
    shape = (vision.hidden_size, vision.spatial_merge_size, vision.out_hidden_size)
    return [Merger(spec, *shape, deepstack=place > 0) for place in range(1 + len(vision.deepstack_visual_indexes))]
