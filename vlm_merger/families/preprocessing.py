"""A model's tokenizer and picture settings, to and from the files of a Hugging Face processor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from tokenizers import AddedToken
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerFast, ProcessorMixin

from vlm_merger.data.encoding import Encoded, normalise
from vlm_merger.data.sample import Kind, Media
from vlm_merger.families.encoder import Encoder
from vlm_merger.families.template import ChatFormat
from vlm_merger.model.compressors import require_size
from vlm_merger.model.errors import UserError
from vlm_merger.model.plan import require_changeable
from vlm_merger.model.sizing import Resolution
from vlm_merger.support.files import read_json, write_json

GENERATION = "generation_config.json"
FILES = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}


@dataclass(frozen=True)
class Pixels:
    resolution: Resolution = Resolution()  # noqa: RUF009 (frozen)
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)

    @classmethod
    def of(cls, resolution: Resolution, images: dict[str, Any]) -> Self:
        """`images` is an image processor's config."""
        return cls(resolution, tuple(images.get("image_mean", cls.mean)), tuple(images.get("image_std", cls.std)))

    def normalised(self, patches: Tensor) -> Tensor:
        """[N,P] uint8 → float32."""
        return normalise(patches, self.mean, self.std)


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_generation(folder: Path) -> dict[str, Any]:
    """A model's sampling settings and end tokens."""
    stated = read_optional(folder / GENERATION)
    return {key: value for key, value in stated.items() if key not in ("_from_model_config", "transformers_version")}


def processor_parts(folder: Path) -> list[dict[str, Any]]:
    """The configs of the image processor and of the video processor."""
    joint = read_optional(folder / "processor_config.json")
    return [joint.get(part) or read_optional(folder / name) for part, name in FILES.items()]


def open_tokenizer(folder: Path, chat: ChatFormat) -> PreTrainedTokenizerFast:
    """With the control tokens added, where it lacks them, and with the processor's chat template, if there is one."""
    if not (folder / "tokenizer.json").exists():
        raise UserError(f"{folder} has no tokenizer.json.")
    # The file as it stands. AutoTokenizer would rebuild it from its class's rules, which SmolLM2's does not follow.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left")  # for batched generation
    tokenizer.init_kwargs.pop("auto_map", None)  # it would be saved again, without the code that it names
    added = [AddedToken(token, special=True, normalized=False) for token in chat.control_tokens]
    tokenizer.add_tokens(added, special_tokens=True)
    pieces = [chat.control_tokens[0], "user\nOne, two", chat.turn_end]
    apart = [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
    if apart != tokenizer.encode("".join(pieces), add_special_tokens=False):
        raise UserError(f"The tokenizer of {folder} puts a space before text. Only byte-level ones are supported.")
    tokenizer.eos_token = chat.turn_end
    tokenizer.pad_token = tokenizer.pad_token or chat.turn_end
    older = read_optional(folder / "chat_template.json").get("chat_template")
    tokenizer.chat_template = older or (tokenizer.chat_template and tokenizer.get_chat_template())
    return tokenizer


def save_processor(processor: ProcessorMixin, folder: Path, own_class: type | None) -> None:
    """`own_class` is the processor that the export carries, if it carries code."""
    processor.tokenizer.padding_side = processor.tokenizer.init_kwargs["padding_side"] = "left"  # for batches
    processor.save_pretrained(folder)
    joint = read_json(folder / "processor_config.json")
    for part in FILES.keys() & joint.keys():  # vLLM reads these
        write_json(folder / FILES[part], joint[part])
    if own_class:
        joint["auto_map"] = {"AutoProcessor": f"{own_class.__module__.rpartition('.')[2]}.{own_class.__name__}"}
        # Under a stock name, AutoProcessor would take the stock class unless told to trust ours, and say nothing.
        joint["processor_class"] = own_class.__name__
        write_json(folder / "processor_config.json", joint)


@dataclass(frozen=True)
class StockSettings:
    """What makes an unchanged checkpoint read media at some resolution."""

    processor: dict[str, Any] = field(default_factory=dict)  # attributes of transformers' processor
    vllm: dict[str, dict[str, Any]] = field(default_factory=dict)  # flags with their JSON; empty where vLLM cannot


@dataclass(frozen=True)
class Preprocessing(ABC):
    tokenizer: PreTrainedTokenizerFast
    pixels: Pixels
    patch: int
    size: int
    elastic_sizes: Sequence[int] = ()
    video_size: int | None = None  # where it is not `size`
    generation: dict[str, Any] = field(default_factory=dict, kw_only=True)  # the source's, which an export keeps

    @property
    def sizes(self) -> Sequence[int]:
        return self.elastic_sizes or [self.size]

    def size_of(self, kind: Kind) -> int:
        return self.video_size if kind == "video" and self.video_size else self.size

    def sized(self, size: int | None = None, video_size: int | None = None) -> Self:
        for wanted in (size, video_size):
            require_size(self.size if wanted is None else wanted, self.sizes)
        return replace(self, size=size or self.size, video_size=video_size)

    def at(self, **changes: Any) -> Self:
        """With some fields of the resolution changed."""
        return replace(self, pixels=replace(self.pixels, resolution=replace(self.pixels.resolution, **changes)))

    def asked(self, **changes: Any) -> Self:
        """The same for a user's changes, which may change a boldness, but not bring one in."""
        if "boldness" in changes:
            require_changeable(self.pixels.resolution.boldness, changes["boldness"])
        return self.at(**changes)

    def save_generation(self, folder: Path) -> None:
        """An answer ends where training ended it, and wherever the source's did."""
        theirs = self.generation.get("eos_token_id")
        ends = [self.encoder().end, *(theirs if isinstance(theirs, list) else [theirs])]
        ends = [end for end in dict.fromkeys(ends) if end is not None]
        ours = {"eos_token_id": ends if len(ends) > 1 else ends[0], "pad_token_id": self.tokenizer.pad_token_id}
        write_json(folder / GENERATION, self.generation | ours)

    def model_inputs(self, samples: Sequence[Encoded]) -> dict[str, Tensor]:
        """What the exported processor gives for the same conversations, padded on the left."""
        return {
            "input_ids": left_padded([sample.input_ids for sample in samples], self.tokenizer.pad_token_id),
            "attention_mask": left_padded([torch.ones_like(sample.input_ids) for sample in samples]),
            **self.media_inputs(samples),
        }

    @abstractmethod
    def media_inputs(self, samples: Sequence[Encoded]) -> dict[str, Tensor]: ...

    @abstractmethod
    def encoder(self) -> Encoder: ...

    @abstractmethod
    def save(self, folder: Path, remote_code: bool) -> None: ...

    @abstractmethod
    def stock_settings(self, media: Sequence[Media]) -> StockSettings | None:
        """For media like those. None where the stock processor does not take them."""

    @abstractmethod
    def describe(self) -> str:
        """For the model card: what a picture becomes."""


def left_padded(rows: list[Tensor], value: int = 0) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")
