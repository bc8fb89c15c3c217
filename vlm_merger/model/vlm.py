"""What the config and the model of every family have."""

import threading
from collections.abc import Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from .errors import UserError
from .exact_loading import ExactLoading
from .merger import MergerSpec

FORMAT_VERSION = 1
PLANNED_FORMAT_VERSION = 2  # of a model that skips repeats, which a reader of version 1 would not do
STOCK_GUARD = "not a stock model: load it with AutoModelForImageTextToText and trust_remote_code=True"


def stock_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__.startswith("transformers.models."))


class MergerConfig(PreTrainedConfig):
    """It stands before a stock config among a class's bases. The defaults are the stock model."""

    # A number of the vision config that can be derived. The saved file has STOCK_GUARD in its place, which the stock
    # config class refuses and prints, where it would otherwise build the wrong model.
    guarded: ClassVar[str]

    format_version: int = FORMAT_VERSION
    merger: dict[str, Any] | None = None  # the fields of MergerSpec
    skips_repeats: bool = False  # how boldly is the processor's setting

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > PLANNED_FORMAT_VERSION:
            raise UserError(f"This model has format {self.format_version}. Upgrade vlm-merger to open it.")
        if isinstance(self.vision_config, dict) and isinstance(self.vision_config.get(self.guarded), str):
            self.vision_config: Any = self.vision_config | {self.guarded: self.unguarded()}
        self.merger = self.merger or {"kind": "mlp"}
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, *args: Any, **kwargs: Any) -> Any:
        """Servers choose their ways by the stock `model_type`, so a config that they open answers with it.

        The file keeps its own, which is the class's.
        """
        found = super().from_dict(*args, **kwargs)
        config = found[0] if isinstance(found, tuple) else found
        config.model_type = stock_base(cls).model_type
        return found

    def to_diff_dict(self) -> dict[str, Any]:
        saved = super().to_diff_dict()
        saved["vision_config"][self.guarded] = STOCK_GUARD
        saved["format_version"] = PLANNED_FORMAT_VERSION if self.skips_repeats else FORMAT_VERSION
        if not self.skips_repeats:
            saved.pop("skips_repeats", None)
        return saved

    def unguarded(self) -> int:
        """The number that `guarded` names. The sub-configs are still dicts."""
        raise NotImplementedError

    @property
    def spec(self) -> MergerSpec:
        return MergerSpec(**self.merger or {})

    @property
    def block_size(self) -> int:
        """An elastic model's default."""
        raise NotImplementedError

    def set_block_size(self, size: int) -> None:
        raise NotImplementedError


class Tower(PreTrainedModel):
    """A stock ViT that can be run without its mergers."""

    decisive_settings: ClassVar[tuple[str, ...]]  # of its config: what changes its result and shows in no weight
    spatial_merge_size: int  # the side of the blocks in whose order it takes and gives patches

    def unmerged(self, hidden_states: Tensor, grid_thw: Tensor, size: int | None = None, **kwargs: Any) -> ModelOutput:
        """Patches [N,P], grid_thw [items,3] → `pooler_output` and any `deepstack_features`, [N,d] each."""
        raise NotImplementedError

    def planned(self, hidden_states: Tensor, grid_thw: Tensor, offsets: Tensor) -> ModelOutput:
        """The same under a plan's `offsets` [N]: a patch that is skipped gets the features of its stand-in."""
        raise NotImplementedError


def features_of(output: ModelOutput) -> list[Tensor]:
    """A tower's output as one tensor for each merger."""
    return [output.pooler_output, *getattr(output, "deepstack_features", ())]


class BeforeStock(ExactLoading, PreTrainedModel):
    """It stands before a stock class among a class's bases."""

    config: MergerConfig

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """transformers reads the class's own file for this, and would leave the experts in their slow loop."""
        return stock_base(cls)._can_set_experts_implementation()


class PerThread(threading.local):
    def __init__(self) -> None:
        self.rope_deltas: WeakKeyDictionary[object, Tensor | None] = WeakKeyDictionary()


PER_THREAD = PerThread()


class Body(BeforeStock):
    """Everything but the LM's head. AutoModel gives this."""

    tower_class: ClassVar[type[Tower]]
    _keys_to_ignore_on_load_unexpected = [r"^lm_head\.weight$"]

    def __init__(self, config: MergerConfig) -> None:
        engine = config.text_config._attn_implementation
        if engine in ("vllm", "sglang"):  # they rewrite layers by pattern, and then answer wrongly with no warning
            raise UserError(
                f"The transformers back end of {engine} cannot run this model. Serve it with vlm-merger's vLLM plugin, "
                "and without --model-impl. The README.md in the model's folder has the commands."
            )
        PreTrainedModel.__init__(self, config)  # the stock class's would build a stock tower first
        self.elastic_sizes = config.spec.elastic_sizes

    @property
    def rope_deltas(self) -> Tensor | None:
        """[R,1]: how far the next positions are from the tokens' count. They outlast a call, so are a thread's own."""
        return PER_THREAD.rope_deltas.get(self)

    @rope_deltas.setter
    def rope_deltas(self, deltas: Tensor | None) -> None:
        PER_THREAD.rope_deltas[self] = deltas

    def require_own_processor(self, inputs_are_elastic: bool, inputs_are_planned: bool) -> None:
        if bool(self.elastic_sizes) != inputs_are_elastic:
            reason = "only one of the two is elastic"
        elif self.config.skips_repeats and not inputs_are_planned:
            reason = "they have no plan of what to skip"
        else:
            return
        raise UserError(
            f"These pixels were not made by this model's processor, as {reason}. "
            "Load it from the model's folder, with trust_remote_code=True."
        )


def keep_initial_values(mergers: Sequence[nn.Module]) -> None:
    """transformers would initialise them again, by its own rule."""
    for merger in mergers:
        for module in merger.modules():
            module._is_hf_initialized = True  # type: ignore[assignment]


class VLM(BeforeStock):
    """A stock model for generation, with our mergers."""

    body_class: ClassVar[type[Body]]
    lm_head: nn.Linear

    def __init__(self, config: MergerConfig) -> None:
        PreTrainedModel.__init__(self, config)  # the stock class's would build a stock body first
        self.model = self.body_class(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()

    @property
    def has_tied_head(self) -> bool:
        return self.lm_head.weight is self.get_input_embeddings().weight

    @property
    def tower(self) -> Tower:
        raise NotImplementedError

    @property
    def mergers(self) -> Sequence[nn.Module]:
        """The main one first."""
        raise NotImplementedError

    @property
    def lm(self) -> PreTrainedModel:
        """The language model, without its head."""
        raise NotImplementedError
