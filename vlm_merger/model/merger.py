"""A merger is a compressor plus a two-layer projector."""

from collections.abc import Sequence
from copy import copy
from dataclasses import asdict, dataclass, field
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .blocks import folded, resampled
from .compressors import COMPRESSORS, SELECTORS, build_compressor
from .drop import Drop
from .errors import UserError

ProjectorInit = Literal["torch", "fan_in"]


@dataclass(frozen=True)
class MergerSpec:
    """Left unset, the projector is as wide as its input, and starts as its compressor says, or else as `torch`."""

    kind: str = "mlp"
    projector_width: int | None = None
    projector_init: ProjectorInit | None = None
    options: dict[str, Any] = field(default_factory=dict)
    sizes: Sequence[int] | None = None  # the block sizes that its weights serve; every first norm then spans one patch
    stock: dict[str, Any] | None = None  # the `size` and `projector_width` of an inherited MLP that runs beside it

    @property
    def concatenates(self) -> bool:
        """Whether the projector sees a block's patches side by side, as in the stock mergers."""
        return getattr(COMPRESSORS.get(self.kind), "concatenates", False)

    def require_plannable(self) -> None:
        """Refuses a merger that cannot skip repeats."""
        if self.elastic_sizes:
            raise UserError("An elastic model cannot skip repeats. Fix its size first, with `export --size K`.")
        if self.selector:
            raise UserError(f"The merger {self.kind} cannot skip repeats, as it chooses its tokens after the ViT.")

    @property
    def selector(self) -> type[Drop] | None:
        return SELECTORS.get(self.kind)

    @property
    def stock_spec(self) -> "MergerSpec":
        return MergerSpec(projector_width=(self.stock or {}).get("projector_width"))

    def stored(self) -> dict[str, Any]:
        """For a config. Without an inherited MLP it is as the first release wrote it."""
        return {key: value for key, value in asdict(self).items() if key != "stock" or value}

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

    def __init__(
        self, spec: MergerSpec, dim: int, size: int, out_dim: int, deepstack: bool, stock: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.size = size
        self.stock = stock
        self.pooled = not spec.concatenates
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

    def compressor_at(self, size: int | None) -> tuple[nn.Module, dict[str, int]]:
        """What to call for blocks of this size, and the keywords to add. The compressor itself is never changed."""
        if size is None or not getattr(self.compressor, "elastic", False) or size == self.compressor.size:
            return self.compressor, {}
        if "size" in signature(type(self.compressor).forward).parameters:
            return self.compressor, {"size": size}
        sized = copy(self.compressor)  # for one that reads self.size; the copy shares its weights
        sized.size = size  # type: ignore[assignment]
        return sized, {}

    def shared_inputs(self, grid_thw: Tensor, patches: int, size: int | None = None) -> dict[str, Tensor]:
        compressor, sized = self.compressor_at(size)
        if not hasattr(compressor, "shared_inputs"):
            return {}
        return compressor.shared_inputs(grid_thw, patches, **sized)  # type: ignore[operator]

    def forward(self, x: Tensor, grid_thw: Tensor | None = None, size: int | None = None, **shared: Tensor) -> Tensor:
        """x [N,d], grid_thw [images,3] → [B,out].

        transformers' own code calls this without a grid. It gets x back, and the family merges afterwards.
        """
        if grid_thw is None:
            return x
        compressor, sized = self.compressor_at(size)
        summary = compressor(self.normed(x), grid_thw, **shared, **sized)
        tokens = self.linear_fc2(self.act_fn(self.linear_fc1(self.norm(summary) if self.pooled else summary)))
        if self.stock is None:
            return tokens
        return tokens + self.stock(resampled(x, size or self.size, self.stock.size), grid_thw)  # type: ignore[arg-type]

    @torch.no_grad()
    def inherit(self, stock: "Merger") -> None:
        """Begins to compute what the MLP `stock` does on blocks that are resampled to its size.

        A compressor's own path starts at zero beside a copy of it. An MLP takes the resampling into its first linear;
        hidden units that `stock` lacks keep their random inputs and start with no output.
        """
        self.linear_fc2.weight.zero_()
        self.linear_fc2.bias.zero_()
        if self.stock is not None:
            self.stock.load_state_dict(stock.state_dict())
            return
        weight = stock.linear_fc1.weight.float()
        bias = stock.linear_fc1.bias.float()
        if self.norm_width == stock.norm_width:
            self.norm.load_state_dict(stock.norm.state_dict())
        else:  # it spans the block, so its scale and shift belong to the resampled cells
            bias = bias + weight @ stock.norm.bias.float()
            weight = weight * stock.norm.weight
        units = len(weight)
        self.linear_fc1.weight[:units] = folded(weight, self.size, stock.size)
        self.linear_fc1.bias[:units] = bias
        self.linear_fc2.weight[:, :units] = stock.linear_fc2.weight
        self.linear_fc2.bias[:] = stock.linear_fc2.bias


def build_mergers(spec: MergerSpec, vision: Any) -> list[Merger]:
    """The main merger, then one for each DeepStack layer. `vision` has the widths, as in a Qwen vision config."""
    dim = vision.hidden_size
    size = vision.spatial_merge_size
    out_dim = vision.out_hidden_size

    def build(deepstack: bool) -> Merger:
        stock = Merger(spec.stock_spec, dim, spec.stock["size"], out_dim, deepstack) if spec.stock else None
        return Merger(spec, dim, size, out_dim, deepstack, stock)

    places = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
    return [build(deepstack=place > 0) for place in range(places)]


def merge(mergers: Sequence[nn.Module], features: Sequence[Tensor], grid_thw: Tensor, size: int | None) -> list[Tensor]:
    """Each merger's input [N,d] → its output [B,out]."""
    first = mergers[0]
    shared = first.shared_inputs(grid_thw, len(features[0]), size) if isinstance(first, Merger) else {}
    return [merger(x, grid_thw, size, **shared) for merger, x in zip(mergers, features, strict=True)]
