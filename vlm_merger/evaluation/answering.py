"""Greedy answers to conversations, in batches."""

from collections.abc import Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import GenerationConfig

from vlm_merger import moved
from vlm_merger.checkpoints.features import CachedViT
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.encoding import Encoded
from vlm_merger.data.locate import with_frames
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import Kind, Media, Sample, Turn
from vlm_merger.engine.ranks import fast_dtype
from vlm_merger.errors import UserError
from vlm_merger.evaluation.prefill import Meter, Timing, time_prefill
from vlm_merger.families.preprocessing import Preprocessing
from vlm_merger.terminal import log

BATCH_TOKENS = 32_768  # padding included
Tag = TypeVar("Tag")


class Reply(NamedTuple):
    text: str
    cut: bool  # whether the limit ended it


def model_inputs(samples: Sequence[Encoded], preprocessing: Preprocessing) -> dict[str, Tensor]:
    """What the exported processor gives for the same conversations, padded on the left."""
    return preprocessing.model_inputs(samples)


def question_about(text: str, images: Sequence[str] = (), videos: Sequence[str] = ()) -> Sample:
    """The files come first, and the text stays text."""
    files: list[tuple[Kind, Sequence[str]]] = [("image", images), ("video", videos)]
    media = [with_frames(Media(kind, [{"path": str(path)}]), Path()) for kind, paths in files for path in paths]
    return Sample([Turn("user", [*[None] * len(media), text])], [Reader().measure(item) for item in media])


def finest_size(sample: Sample, preprocessing: Preprocessing, limit: int, video_size: int | None = None) -> int:
    """The smallest block size at which the sample has at most `limit` visual tokens."""
    for size in preprocessing.sizes:
        if (tokens := preprocessing.sized(size, video_size).encoder().layout(sample).visual) <= limit:
            return size
    raise UserError(
        f"Even at {size}×{size} this takes {tokens:,} visual tokens, which is over {limit:,}. "
        "Lower --max-pixels or --max-frames."
    )


def batches(prompts: Iterator[tuple[Tag, Encoded]], size: int) -> Iterator[list[tuple[Tag, Encoded]]]:
    """Each prompt comes with a tag of the caller's."""
    batch: list[tuple[Tag, Encoded]] = []
    for item in prompts:
        longest = max(len(prompt.input_ids) for _, prompt in [*batch, item])
        if batch and (len(batch) == size or longest * (len(batch) + 1) > BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


class Answerer:
    def __init__(
        self,
        source: ModelSource,
        dtype: torch.dtype | None = None,
        device: str | None = None,
        size: int | None = None,
        video_size: int | None = None,
        **resolution: Any,
    ) -> None:
        self.source, self.preprocessing = source, source.preprocessing.at(**resolution).sized(size, video_size)
        self.encoder = self.preprocessing.encoder()
        self.model = source.load(dtype).to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
        if self.model.dtype == torch.bfloat16 and fast_dtype() != "bfloat16":
            log.print("Warning: this device has no bf16 instructions. --dtype float32 may be many times faster.")
        self.meter = Meter()
        self.end = self.encoder.end
        # A source's own settings may sample, or penalise repeats.
        self.model.generation_config = GenerationConfig(
            eos_token_id=self.end, pad_token_id=self.encoder.tokenizer.pad_token_id
        )

    def at(self, **resolution: Any) -> "Answerer":
        """The same weights, with some fields of the resolution changed."""
        other = copy(self)
        other.preprocessing, other.meter = self.preprocessing.at(**resolution), Meter()
        other.encoder = other.preprocessing.encoder()
        return other

    def encode(self, sample: Sample, reader: Reader | None = None) -> Encoded:
        return self.encoder.encode(self.encoder.layout(sample), reader or Reader(), prompt=True)

    def answer(self, prompts: Sequence[Encoded], max_new_tokens: int) -> list[str]:
        return [reply.text for reply in self.reply(prompts, [max_new_tokens] * len(prompts))]

    def reply(self, prompts: Sequence[Encoded], limits: Sequence[int]) -> list[Reply]:
        """Each prompt has its own limit, in tokens."""
        for prompt in prompts:
            self.meter.note(prompt)
        return self.write(prompts, limits)

    def prefill(self, prompts: Sequence[Encoded]) -> Timing | None:
        """The time from pixels to the first token. With cached features there is none to report."""
        if not prompts or isinstance(self.model.tower.unmerged, CachedViT):
            return None
        return time_prefill(self.model, lambda prompt: self.generate([prompt], 1), prompts)

    def generate(self, prompts: Sequence[Encoded], max_new_tokens: int) -> list[str]:
        return [reply.text for reply in self.write(prompts, [max_new_tokens] * len(prompts))]

    @torch.inference_mode()
    def write(self, prompts: Sequence[Encoded], limits: Sequence[int]) -> list[Reply]:
        """As `reply`, unmetered."""
        inputs = {key: value.to(self.model.device) for key, value in model_inputs(prompts, self.preprocessing).items()}
        written = self.model.generate(**inputs, max_new_tokens=max(limits), do_sample=False)
        rows = written[:, inputs["input_ids"].shape[1] :].tolist()
        answers = [ids[:limit] for ids, limit in zip(rows, limits, strict=True)]
        return [Reply(self.encoder.written(ids), self.end not in ids) for ids in answers]


if not TYPE_CHECKING:
    __getattr__ = moved.names_of(__name__)
