"""The FLOPs that a rank spent on a step, for `tflops` and `mfu`. Recomputation is not counted, as is usual."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from vlm_merger.data.encoding import Grid
from vlm_merger.families.shapes import Shapes
from vlm_merger.training.packs import Pack
from vlm_merger.training.shortcuts import ROW_WISE, saves_enough

if TYPE_CHECKING:
    from vlm_merger.training.packed_model import PackedModel


def trains(modules: Iterable[nn.Module]) -> bool:
    return any(parameter.requires_grad for module in modules for parameter in module.parameters())


def matrix_weights(module: nn.Module, adapters: bool) -> int:
    """Of LoRA's linear layers, or of the others. The experts' adapters are folded in, and meet no token."""
    return sum(
        layer.in_features * layer.out_features
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear) and ("lora_" in name) == adapters and "experts" not in name.split(".")
    )


class Computed:
    """Make it before a feature cache takes the ViT's place, so that it sees only what the ViT really gets."""

    def __init__(self, model: "PackedModel") -> None:
        vlm = model.vlm
        self.frozen_lm, self.shortcuts, self.backend = model.frozen_lm, bool(model.shortcuts), model.backend
        self.seen: list[Grid] = []  # by the ViT, since the step began
        self.vision_trains = trains(model.family.tower_blocks(vlm))
        self.mergers_train, self.head_trains = trains(vlm.mergers), trains([vlm.lm_head])
        self.adapters = matrix_weights(vlm.lm.layers, adapters=True)
        self.layers_train = trains(vlm.lm.layers) and not self.adapters
        last = [module for name, module in vlm.lm.layers[-1].named_modules() if model.shortcuts and name in ROW_WISE]
        self.last_weights = sum(matrix_weights(module, adapters=False) for module in last)
        self.last_adapters = sum(matrix_weights(module, adapters=True) for module in last)
        run_vit = vlm.tower.unmerged

        def noted(pixels: Tensor, grid_thw: Tensor, **options: Any) -> Any:
            self.seen.extend(map(tuple, grid_thw.tolist()))
            return run_vit(pixels, grid_thw, **options)

        vlm.tower.unmerged = noted

    def of_step(self, packs: list[Pack], shapes: Shapes, teacher: Shapes | None) -> float:
        total = shapes.flops(self.seen, 0, 0).vision * (3 if self.vision_trains else 1)
        for pack in packs:
            total += self.forward(pack, shapes) + self.backward(pack, shapes)
            if teacher and pack.teacher:
                total += self.forward(pack.teacher, teacher)
        return total

    def forward(self, pack: Pack, shapes: Shapes) -> float:
        """All but the ViT."""
        flops = shapes.flops(pack.grids, 0, len(pack.targets))
        matrices = self.layers(pack, shapes, len(pack.input_ids)) + self.lora(pack)
        return flops.mergers + matrices + self.attention(pack, shapes) + flops.head

    def backward(self, pack: Pack, shapes: Shapes) -> float:
        """A product costs as much again for its input's gradient, and again for its weight's."""
        rows, logits = len(pack.input_ids), len(pack.targets)
        if self.frozen_lm:
            assert pack.seeing is not None and pack.seeing_targets is not None
            logits = pack.seeing_targets
            if self.shortcuts and saves_enough(len(pack.seeing), rows):
                rows = len(pack.seeing)
        flops = shapes.flops(pack.grids, 0, logits)
        return (
            flops.mergers * (2 if self.mergers_train else int(self.vision_trains))
            + self.layers(pack, shapes, rows) * (2 if self.layers_train else 1)
            + 2 * (self.lora(pack) + self.attention(pack, shapes))
            + flops.head * (2 if self.head_trains else 1)
        )

    def layers(self, pack: Pack, shapes: Shapes, rows: int) -> float:
        """Much of the last layer runs only where a token is predicted."""
        return 2 * (rows * (shapes.layers.weights - self.last_weights) + len(pack.targets) * self.last_weights)

    def lora(self, pack: Pack) -> float:
        return 2 * (len(pack.input_ids) * (self.adapters - self.last_adapters) + len(pack.targets) * self.last_adapters)

    def attention(self, pack: Pack, shapes: Shapes) -> float:
        causal = sum(shapes.flops([], length, 0).attention for length in pack.lengths)
        return 2 * causal if self.backend == "eager" else causal  # eager fills the whole square
