"""What the rest of the product may ask of a model type."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast, ProcessorMixin

from vlm_merger.data.encoding import Grid
from vlm_merger.families.hub_code import LOAD_OPTIONS, without_code
from vlm_merger.families.preprocessing import Pixels, Preprocessing, open_tokenizer
from vlm_merger.families.shapes import Shapes
from vlm_merger.families.template import ChatFormat
from vlm_merger.families.tiny import counting_tokenizer
from vlm_merger.model.errors import UserError
from vlm_merger.model.exact_loading import require_exact_weights
from vlm_merger.model.merger import merge
from vlm_merger.model.modeling import model_class
from vlm_merger.model.variants import Variant
from vlm_merger.model.vlm import VLM, MergerConfig, features_of, stock_base
from vlm_merger.support.files import read_json

Part = Literal["mergers", "llm", "vision"]
Weights = dict[str, Tensor]
OUR_KEYS = (
    "format_version",
    "merger",
    "skips_repeats",
    "vision_rope",
    "qk_norm",
    "model_type",
    "auto_map",
    "architectures",
)


@dataclass(frozen=True)
class Segments:
    """The boundaries inside a pack."""

    lengths: Sequence[int]
    starts: Tensor  # [segments + 1], int32, on the device
    backend: str

    @classmethod
    def of(cls, lengths: Sequence[int], backend: str, device: torch.device) -> "Segments":
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(lengths, starts.to(device, non_blocking=True), backend)


class Family(ABC):
    """A subclass is a family, and an instance is one of its variants."""

    chat: ClassVar[ChatFormat]
    processor_class: ClassVar[type[ProcessorMixin]]  # the one that an export with code carries
    tower_prefix: ClassVar[str]  # of its weights' names
    merger_prefixes: ClassVar[tuple[str, ...]]
    lora_targets: ClassVar[str]  # a pattern for the LM's linear layers
    vllm_takes_video: ClassVar[bool] = True  # in vLLM's own class, without our plugin
    needs_grid: ClassVar[bool] = True  # whether the positions assume a token for every block
    packs = True  # whether the LM can run samples end to end, each as if alone. If not, each gets a row

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.name = variant.name
        self.title = variant.title
        self.traits = variant.traits
        self.model_class = model_class(variant)
        self.stock_class: type[PreTrainedModel] = stock_base(self.model_class)

    # Loading and saving.

    def read_config(self, folder: Path) -> MergerConfig:
        content = without_code(read_json(folder / "config.json"))
        del content["model_type"]
        return self.model_class.config_class(**self.tidy_config(content))

    def tidy_config(self, content: dict[str, Any]) -> dict[str, Any]:
        """From config.json to the arguments of our config class."""
        return content

    def load(self, folder: Path, config: MergerConfig, dtype: torch.dtype | str, **options: Any) -> VLM:
        try:
            return self.model_class.from_pretrained(folder, config=config, dtype=dtype, **LOAD_OPTIONS, **options)
        except SafetensorError as error:
            raise UserError(f"The weights in {folder} are damaged: {error}") from None

    @abstractmethod
    def pixels(self, folder: Path, config: MergerConfig) -> Pixels: ...

    def tokenizer(self, folder: Path) -> PreTrainedTokenizerFast:
        return open_tokenizer(folder, self.chat)

    @abstractmethod
    def preprocessing_with(
        self, tokenizer: PreTrainedTokenizerFast, folder: Path, config: MergerConfig, pixels: Pixels
    ) -> Preprocessing: ...

    def preprocessing(self, folder: Path, config: MergerConfig, pixels: Pixels) -> Preprocessing:
        tokenizer = self.tokenizer(folder)
        for key, token in self.chat.token_keys.items():
            found = tokenizer.convert_tokens_to_ids(token)
            if found != getattr(config, key):
                raise UserError(f"{folder}: the tokenizer's {token} is {found}, which is not the config's {key}.")
        return self.preprocessing_with(tokenizer, folder, config, pixels)

    def rough_preprocessing(self, folder: Path, config: MergerConfig, pixels: Pixels) -> Preprocessing:
        """Good for counting tokens, where the folder has no tokenizer."""
        return self.preprocessing_with(counting_tokenizer(self.chat), folder, config, pixels)

    @abstractmethod
    def is_stock(self, config: MergerConfig) -> bool:
        """Whether transformers' own class computes this model."""

    def stock_config(self, config: MergerConfig) -> dict[str, Any]:
        content = {key: value for key, value in config.to_dict().items() if key not in OUR_KEYS}
        return self.stock_class.config_class(**content, architectures=[self.stock_class.__name__]).to_diff_dict()

    def portable(self, content: dict[str, Any]) -> dict[str, Any]:
        """A config.json in the words that every release of transformers reads."""
        return content

    def as_published(self, weights: Weights) -> Weights:
        """The layout of the makers' own files, where it is not the model's."""
        return weights

    def in_authors_layout(self, config: MergerConfig, weights: Weights) -> tuple[dict[str, Any], Weights]:
        raise UserError(f"The authors' layout holds only Qwen3-VL, and this is {self.title}.")

    @abstractmethod
    def write_random(self, out: Path, texts: Sequence[str] = ()) -> None:
        """A tiny stock model, whose tokenizer knows the words of `texts`."""

    # Its parts.

    def part_of(self, name: str) -> Part:
        if name.startswith(self.merger_prefixes):
            return "mergers"
        return "vision" if name.startswith(self.tower_prefix) else "llm"

    @abstractmethod
    def new_mergers(self, config: MergerConfig) -> dict[str, nn.Module]:
        """By their names in the model, the main one first."""

    @abstractmethod
    def tower_blocks(self, vlm: VLM) -> Sequence[nn.Module]: ...

    def deepstack_layers(self, config: MergerConfig) -> Sequence[int]:
        return getattr(config.vision_config, "deepstack_visual_indexes", ())

    def keep_layers(self, config: MergerConfig, layers: int) -> None:
        """Cuts the LM down to its first layers."""
        deepstack = len(self.deepstack_layers(config))
        depth = config.text_config.num_hidden_layers
        if not deepstack <= layers <= depth:
            least = f"{deepstack}, one for each DeepStack merger," if deepstack else "1"
            raise UserError(f"llm_layers must be from {least} to {depth}.")
        config.text_config.num_hidden_layers = layers

    def learns(self, name: str) -> bool:
        """False for a weight that no gradient reaches."""
        return True

    def router_of(self, layer: nn.Module) -> nn.Module | None:
        """In a mixture of experts: the module that gives (logits [L,E], weights [L,k], experts [L,k])."""
        return None

    def expert_weights(self, vlm: VLM) -> list[str]:
        """The names of the stacked ones, which are not linear layers."""
        return []

    def with_new_mergers(
        self,
        config: MergerConfig,
        weights: Weights,
        seed: int,
        norm: Weights | None = None,
        stock: Sequence[nn.Module] = (),
    ) -> VLM:
        """A model that is good for saving only: its rotary buffers stay on the meta device.

        `weights` are all the others. The main merger's first norm starts from `norm`. The mergers inherit `stock`.
        """
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            mergers = self.new_mergers(config)
        if norm:
            next(iter(mergers.values())).first_norm.load_state_dict(norm)  # type: ignore[union-attr]
        for merger, inherited in zip(mergers.values(), stock, strict=False):  # DeepStack's may be left out
            merger.inherit(inherited)  # type: ignore[operator]
        dtype = weights["lm_head.weight"].dtype
        for place, merger in mergers.items():
            weights = weights | merger.to(dtype).state_dict(prefix=f"{place}.")
        with torch.device("meta"):
            model = self.model_class(config)
        result = model.load_state_dict(weights, strict=False, assign=True)
        require_exact_weights("The source", result.missing_keys, result.unexpected_keys)
        if config.tie_word_embeddings:
            model.lm_head.weight = model.get_input_embeddings().weight
        return model

    # Running it on a pack.

    def take_packs(self, vlm: VLM, attention: str) -> None:
        """Makes whatever mixes tokens obey the keyword `segments`, as the attention function of this name does."""
        vlm.lm.config._attn_implementation = attention

    def tower_hints(self, segments: Segments) -> dict[str, Any]:
        """Keywords for `unmerged`, from the frames as segments."""
        return {}

    def in_blocks(self, x: Tensor, grids: Sequence[Grid], size: int) -> tuple[Tensor, Sequence[Grid]]:
        """A value for each patch, [N,d] in the tower's order → in block order, with the grids of those patches."""
        return x, grids

    def unmerged(self, vlm: VLM, pixels: Tensor, grids: Sequence[Grid], size: int, **hints: Any) -> list[Tensor]:
        """Patches [N,P] → the ViT's features for each merger, [N,d]."""
        return features_of(vlm.tower.unmerged(pixels, torch.tensor(grids, device=pixels.device), size=size, **hints))

    def planned(self, vlm: VLM, pixels: Tensor, grids: Sequence[Grid], offsets: Tensor) -> list[Tensor]:
        """The same under a plan's `offsets` [N]."""
        return features_of(vlm.tower.planned(pixels, torch.tensor(grids, device=pixels.device), offsets))

    def merged(
        self, mergers: Sequence[nn.Module], features: list[Tensor], grids: Sequence[Grid], size: int
    ) -> list[Tensor]:
        """The ViT's features for each merger, [N,d] → its tokens [B,h]."""
        return merge(mergers, features, torch.tensor(grids, device=features[0].device), size)

    def patch_order(self, size: int) -> int:
        """The side of the blocks in whose order the ViT takes and gives patches, when the mergers' is `size`."""
        return size

    @abstractmethod
    def lm_inputs(
        self, input_ids: Tensor, positions: Tensor, visual: Tensor, deepstack: list[Tensor]
    ) -> dict[str, Any]:
        """The LM's keywords beside its embeddings, from ids [R,L], positions [axes,R,L] and the visual mask [R,L]."""

    # What it costs.

    @abstractmethod
    def shapes(self, config: MergerConfig, folder: Path | None = None) -> Shapes:
        """`folder` has the processor's files."""
