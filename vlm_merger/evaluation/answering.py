"""A loaded model, which answers conversations in batches."""

import io
import os
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from PIL import Image
from torch import Tensor
from transformers import GenerationConfig

from vlm_merger.checkpoints.features import cache_of
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.encoding import Encoded
from vlm_merger.data.media import Reader
from vlm_merger.data.media_files import Roots
from vlm_merger.data.reading.locate import with_frames
from vlm_merger.data.sample import TOO_LONG, BadRow, Kind, Media, Sample, Turn
from vlm_merger.engine.ranks import fast_dtype, usable_gpus
from vlm_merger.evaluation.decoding import Decoder
from vlm_merger.evaluation.prefill import Meter, Timing, time_prefill
from vlm_merger.evaluation.questions import Outcome, Question, SharedMedia
from vlm_merger.evaluation.stock_pictures import as_stock_shows, stock_misreads
from vlm_merger.evaluation.workers import Worker
from vlm_merger.families.encoder import Encoder
from vlm_merger.families.preprocessing import Preprocessing
from vlm_merger.model.errors import UserError
from vlm_merger.model.pictures import viewable
from vlm_merger.support.files import digest
from vlm_merger.support.terminal import log

BATCH_TOKENS = 32_768  # padding included
Tag = TypeVar("Tag")
Picture = str | os.PathLike[str] | Image.Image


class Reply(NamedTuple):
    text: str
    cut: bool  # whether the limit ended it


def model_inputs(samples: Sequence[Encoded], preprocessing: Preprocessing) -> dict[str, Tensor]:
    """What the exported processor gives for the same conversations, padded on the left."""
    return preprocessing.model_inputs(samples)


def picture_of(image: Image.Image) -> Media:
    """Upright and in RGB, as a file of it would be read."""
    viewable(image).save(buffer := io.BytesIO(), "BMP")
    return Media("image", [{"data": buffer.getvalue()}])


def question_about(text: str, images: Sequence[Picture] = (), videos: Sequence[str | os.PathLike[str]] = ()) -> Sample:
    """The files come first, and the text stays text."""
    given: list[tuple[Kind, Sequence[Picture]]] = [("image", images), ("video", videos)]
    media = [
        picture_of(item)
        if isinstance(item, Image.Image)
        else with_frames(Media(kind, [{"path": os.path.expanduser(item)}]), Path())
        for kind, items in given
        for item in items
    ]
    return Reader().measure_sample(Sample([Turn("user", [*[None] * len(media), text])], media))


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


def usual_dtype(source: ModelSource, device: str | None = None) -> torch.dtype:
    """The model's own, unless the CPU would be ten times slower in it than in float32."""
    on_cpu = device == "cpu" or not torch.cuda.is_available()
    is_fast = source.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return torch.float32 if on_cpu and not is_fast else source.dtype


class Answerer:
    def __init__(
        self,
        source: ModelSource,
        dtype: torch.dtype | None = None,
        device: str | None = None,
        size: int | None = None,
        video_size: int | None = None,
        ranks: int | None = 1,
        **resolution: Any,
    ) -> None:
        """`ranks` processes share long lists of questions; None is one for each GPU."""
        self.source, self.preprocessing = source, source.preprocessing.at(**resolution).sized(size, video_size)
        self.encoder = self.served_encoder()
        gpus = 0 if device == "cpu" else usable_gpus()
        self.ranks = ranks or gpus or 1
        if 0 < gpus < self.ranks:
            raise UserError(f"{self.ranks} ranks need as many GPUs, and this machine has {gpus}.")
        device = device or ("cuda" if gpus else "cpu")
        self.model = source.load(dtype or usual_dtype(source, device)).to(device).eval()
        self.started: list[Worker] = []  # shared with the copies that `at` makes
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
        other.encoder = other.served_encoder()
        return other

    def served_encoder(self) -> Encoder:
        """It reads pictures as the model's processor will, once the model is served."""
        encoder = self.preprocessing.encoder()
        if self.source.keeps_stock_processor(encoder.resolution.shrink):
            encoder.show = as_stock_shows
        return encoder

    def misread(self, sample: Sample, roots: Roots) -> bool:
        return self.encoder.show is as_stock_shows and stock_misreads(sample, roots)

    @property
    def identity(self) -> str:
        """What decides its answers."""
        source, encoder = self.source, self.encoder
        weights = source.whole_fingerprint, source.settings_fingerprint, self.model.dtype
        return digest(weights, self.preprocessing.pixels, encoder.size_of)

    def workers(self, wanted: int) -> list[Worker]:
        """The other ranks, which start only once there is work for them."""
        own = self.model.device
        gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count()) if number != own.index]
        devices = (gpus if own.type == "cuda" else ["cpu"] * self.ranks)[: min(max(wanted, 0), self.ranks - 1)]
        self.started.extend(map(Worker, devices[len(self.started) :]))
        return self.started[: len(devices)]

    def stop_workers(self) -> None:
        while self.started:
            self.started.pop().stop()

    def room_after(self, prompt: Encoded) -> int:
        """How many tokens the answer can have. Beyond the LM's last position it would write nonsense."""
        most, used = self.source.config.text_config.max_position_embeddings, int(prompt.positions.max()) + 1
        if used > most:
            raise BadRow(
                TOO_LONG,
                f"the prompt takes {used:,} positions, and the language model has {most:,}. "
                "Lower --max-pixels or --max-frames, or ask about less at once",
            )
        return most - used + 1  # the last token is written, and never read

    def encode(self, sample: Sample, reader: Reader | None = None) -> Encoded:
        reader = replace(reader or Reader(), show=self.encoder.show)
        return self.encoder.encode(self.encoder.layout(sample), reader, prompt=True)

    def answer(self, prompts: Sequence[Encoded], max_new_tokens: int) -> list[str]:
        return [reply.text for reply in self.reply(prompts, [max_new_tokens] * len(prompts))]

    def reply(self, prompts: Sequence[Encoded], limits: Sequence[int]) -> list[Reply]:
        """Each prompt has its own limit, in tokens."""
        for prompt in prompts:
            self.meter.note(prompt)
        return self.write(prompts, limits)

    def prefill(self, prompts: Sequence[Encoded]) -> Timing | None:
        """The time from pixels to the first token. With cached features there is none to report."""
        if not prompts or cache_of(self.model.tower):
            return None
        return time_prefill(self.model, lambda prompt: self.generate([prompt], 1), prompts)

    @torch.inference_mode()
    def generate(self, prompts: Sequence[Encoded], max_new_tokens: int) -> list[str]:
        """Through transformers' own loop, which is the reference and what prefill times are measured on."""
        inputs = {key: value.to(self.model.device) for key, value in model_inputs(prompts, self.preprocessing).items()}
        written = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        return [self.encoder.written(ids) for ids in written[:, inputs["input_ids"].shape[1] :].tolist()]

    def decoder(self) -> Decoder:
        return Decoder(self.model, self.source.family, self.preprocessing, self.end)

    def write(self, prompts: Sequence[Encoded], limits: Sequence[int], decoder: Decoder | None = None) -> list[Reply]:
        """As `reply`, unmetered. A `decoder` that is given again knows the pictures that it has seen."""
        limits = [min(limit, self.room_after(prompt)) for prompt, limit in zip(prompts, limits, strict=True)]
        answers = (decoder or self.decoder()).write(prompts, limits)
        return [Reply(self.encoder.written(ids), self.end not in ids) for ids in answers]

    def answer_unit(self, questions: list[Question], batch_size: int) -> list[Outcome]:
        """Each picture is decoded once and seen once, and prompts of like length share a batch."""
        shared, decoder, prompts, outcomes = SharedMedia(self.encoder), self.decoder(), {}, {}
        for number, question in enumerate(questions):
            try:
                prompt = shared.encode(question)
                self.room_after(prompt)
                prompts[number] = prompt
            except BadRow as fault:
                outcomes[number] = Outcome(fault=fault)
        longest_first = sorted(prompts.items(), key=lambda item: -len(item[1].input_ids))
        for batch in batches(iter(longest_first), batch_size):
            try:
                replies = self.write([p for _, p in batch], [questions[number].limit for number, _ in batch], decoder)
            except torch.OutOfMemoryError:
                raise UserError(f"{self.model.device} ran out of memory. Lower --batch-size or --max-pixels.") from None
            for (number, prompt), reply in zip(batch, replies, strict=True):
                outcomes[number] = Outcome(*reply, prompt.visual_tokens)
        return [outcomes[number] for number in range(len(questions))]

    def meter_all(self, questions: Sequence[Question], outcomes: Sequence[Outcome]) -> None:
        for question, outcome in zip(questions, outcomes, strict=True):
            if not outcome.fault:
                self.meter.note_later(partial(SharedMedia(self.encoder).encode, question), outcome.visual_tokens)
