"""The FLOPs of a stage. `Shapes.flops` has the formula; this applies it to what is planned, and to what was run."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from vlm_merger.data.encoding import Grid, view_of
from vlm_merger.data.sample import Sample
from vlm_merger.families.shapes import Flops, Shapes
from vlm_merger.model.sizing import Resolution
from vlm_merger.training.config import Recipe
from vlm_merger.training.layers import ROW_WISE, saves_enough
from vlm_merger.training.packed_model import PackedModel
from vlm_merger.training.packs import Pack, Packer

CHARACTERS_PER_TOKEN = 4
STOCK_4B = Shapes()


def blind_cost(sample: Sample, resolution: Resolution, max_length: int) -> float:
    """What the sample would cost stock Qwen3-VL-4B, so that balanced steps do not depend on merger or tokenizer."""
    grids = [view_of(media, replace(resolution, shrink=1), block=32).grid(patch=16) for media in sample.media]
    tokens = min(max_length, STOCK_4B.visual_tokens(grids) + sample.characters // CHARACTERS_PER_TOKEN)
    return STOCK_4B.flops(grids, tokens, 0).training(llm_trains=True, vision_trains=False)


def matrix_weights(module: nn.Module, adapters: bool) -> int:
    """Of LoRA's linear layers, or of the others. The experts' adapters are folded in, and meet no token."""
    return sum(
        layer.in_features * layer.out_features
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear) and ("lora_" in name) == adapters and "experts" not in name.split(".")
    )


class FlopCounter:
    """What a rank spent on a step, for `tflops` and `mfu`. Recomputation is not counted, as is usual.

    Make it before a feature cache takes the ViT's place, so that it sees only what the ViT really gets.
    """

    def __init__(self, model: PackedModel, recipe: Recipe) -> None:
        self.model = model
        self.recipe = recipe
        layers = model.vlm.lm.layers
        # These parts of the last layer run only where a token is predicted.
        last = [module for name, module in layers[-1].named_modules() if model.shortcuts and name in ROW_WISE]
        self.last_weights = sum(matrix_weights(module, adapters=False) for module in last)
        self.last_adapters = sum(matrix_weights(module, adapters=True) for module in last)
        self.adapters = matrix_weights(layers, adapters=True)
        self.vit_grids: list[Grid] = []  # since the step began
        run_vit = model.vlm.tower.unmerged

        def counted(pixels: Tensor, grid_thw: Tensor, **options: Any) -> Any:
            self.vit_grids.extend(map(tuple, grid_thw.tolist()))
            return run_vit(pixels, grid_thw, **options)

        model.vlm.tower.unmerged = counted  # type: ignore[method-assign, assignment]

    def of_step(self, packs: list[Pack], packer: Packer) -> float:
        shapes, recipe = packer.shapes, self.recipe
        vit = Flops(vision=shapes.flops(self.vit_grids, 0, 0).vision, mergers=0, layers=0, attention=0, head=0)
        total = vit.training(recipe.llm_trains, recipe.vision_trains)
        for pack in packs:
            total += self.forward(pack, shapes).training(recipe.llm_trains, recipe.vision_trains)
            total += 3 * self.lora(pack) - self.skipped_backward(pack, shapes)
            if packer.teacher and pack.teacher:
                total += self.forward(pack.teacher, packer.teacher.shapes).forward + self.lora(pack.teacher)
        return total

    def forward(self, pack: Pack, shapes: Shapes) -> Flops:
        """Without LoRA, and without the ViT unless it has a plan, which no cache holds."""
        flops = shapes.flops(pack.grids, len(pack.input_ids), len(pack.targets))
        unread = len(pack.input_ids) - len(pack.targets)
        attention = sum(shapes.flops([], length, 0).attention for length in pack.lengths)
        if self.model.backend == "eager":  # it fills the whole square
            attention *= 2
        vision = 0 if pack.offsets is None else shapes.vit_flops(pack.grids, pack.offsets)
        return replace(flops, vision=vision, layers=flops.layers - 2 * unread * self.last_weights, attention=attention)

    def lora(self, pack: Pack) -> float:
        """Its forward pass."""
        return 2 * (len(pack.input_ids) * (self.adapters - self.last_adapters) + len(pack.targets) * self.last_adapters)

    def skipped_backward(self, pack: Pack, shapes: Shapes) -> float:
        """What `Flops.training` counts, and frozen mergers or a frozen LM do without."""
        skipped = 0.0
        if "mergers" not in self.recipe.train:
            skipped += shapes.flops(pack.grids, 0, 0).mergers * (1 if self.recipe.vision_trains else 2)
        if self.model.frozen_lm:
            skipped += shapes.flops([], 0, len(pack.targets) - pack.seeing_targets).head
            if self.model.shortcuts and saves_enough(len(pack.seeing), len(pack.input_ids)):
                skipped += 2 * (len(pack.input_ids) - len(pack.seeing)) * (shapes.layers.weights - self.last_weights)
        return skipped
