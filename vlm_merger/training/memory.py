"""An estimate of a rank's memory, and from it how many layers must recompute their activations."""

import math
from dataclasses import dataclass
from functools import cached_property

from vlm_merger.engine.config import CHECKPOINT_BYTES
from vlm_merger.engine.loss import CHUNK
from vlm_merger.engine.optimizer import SLICE
from vlm_merger.families.shapes import Shapes
from vlm_merger.training.config import StageConfig

USABLE = 0.85  # of a device's memory; the rest goes to its runtime, communication and fragmentation
MEMORY_ADVICE = (
    "Lower pack_tokens and max_length, or image.max_pixels and video.max_frames; "
    "or set checkpoint_layers=all or a higher zero; or use more GPUs, or LoRA."
)


@dataclass(frozen=True)
class Memory:
    """All in bytes."""

    shapes: Shapes
    config: StageConfig
    parameters: int
    trainable: int
    ranks: int

    @property
    def width(self) -> int:
        """Of one value."""
        return 4 if self.config.dtype == "float32" else 2

    @cached_property
    def updated(self) -> float:
        """The parameters whose optimizer is on this rank's device."""
        return 0 if self.config.offloads("optimizer") else self.trainable / self.ranks

    @cached_property
    def states(self) -> float:
        """Weights, gradients, and the float32 master weights with Adam's two moments."""
        weights = self.width * self.parameters / (self.ranks if self.config.zero == 3 else 1)
        if self.config.zero == 3 and self.config.offloads("param"):
            weights = 0
        gradients = self.width * self.trainable / (self.ranks if self.config.zero >= 2 else 1)
        return weights + gradients + CHECKPOINT_BYTES * self.updated

    @property
    def layer_activations(self) -> int:
        """What one LM layer keeps for one token."""
        text = self.shapes.text
        queries, keys = text.num_attention_heads * text.head_dim, text.num_key_value_heads * text.head_dim
        normed = 2 * text.hidden_size + queries + keys  # each norm keeps a float32 copy
        kept = 4 * queries + 3 * text.intermediate_size
        if "llm" in self.config.train:  # the inputs of the norms' gains and of the linears
            kept += normed + 2 * text.hidden_size + text.intermediate_size
        return 4 * normed + self.width * kept + self.shapes.layers.extra_activations

    def peak(self, tokens: int, recomputed: int) -> float:
        """For a pack of `tokens` tokens, taken to be all visual."""
        text, vision = self.shapes.text, self.shapes.vision
        patch_values = tokens * vision.spatial_merge_size**2 * vision.hidden_size
        kept_values = 2 * (1 + len(vision.deepstack_visual_indexes))
        if self.config.vision_trains:
            kept_values += vision.depth
        tower = patch_values * (24 + 12 * self.width)  # one block at work
        layers = tokens * (
            (text.num_hidden_layers - recomputed + 1) * self.layer_activations
            + recomputed * self.width * text.hidden_size
        )
        per_logit = self.width + (16 if self.config.teacher else 8)
        logits = text.vocab_size * (min(tokens, CHUNK) * per_logit + self.width * text.hidden_size)
        at_once = self.updated if self.config.needs_deepspeed(self.ranks) else min(self.trainable, SLICE)
        update = (4 + self.width) * at_once  # the gradient's float32 copy
        return self.states + max(patch_values * kept_values * self.width + max(tower, layers + logits), update)

    def layers_to_recompute(self, tokens: int, capacity: float) -> int:
        layers, wanted = self.shapes.text.num_hidden_layers, self.config.checkpoint_layers
        if wanted == "auto":
            return next((n for n in range(layers) if self.peak(tokens, n) <= USABLE * capacity), layers)
        return layers if wanted == "all" else min(wanted, layers)

    def needs(self, longest: int, samples: int, pack_tokens: int, capacity: float) -> tuple[float, int]:
        """The peak of a step whose samples are all the `longest`, and the layers that it recomputes to fit."""
        tokens = max(longest, min(pack_tokens, longest * math.ceil(samples / self.ranks)))
        recomputed = self.layers_to_recompute(tokens, capacity)
        return self.peak(tokens, recomputed), recomputed

    @property
    def model_bytes(self) -> int:
        """Of an assembled model, or an export."""
        return self.width * self.parameters

    @property
    def checkpoint_bytes(self) -> int:
        return CHECKPOINT_BYTES * self.trainable
