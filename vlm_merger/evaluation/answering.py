"""A loaded model, which answers conversations in batches."""

import gc
import io
import os
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import GenerationConfig

from vlm_merger.checkpoints import custom
from vlm_merger.checkpoints.features import FeatureCache, cache_features
from vlm_merger.checkpoints.hub import model_folder
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.encoding import Encoded
from vlm_merger.data.media import Reader
from vlm_merger.data.media_files import Roots
from vlm_merger.data.reading.media_entries import with_frames
from vlm_merger.data.sample import TOO_LONG, BadRow, Kind, Media, Sample, Turn
from vlm_merger.engine.ranks import fast_dtype, usable_gpus
from vlm_merger.evaluation.decoding import Decoder
from vlm_merger.evaluation.questions import Outcome, Question, SharedMedia
from vlm_merger.evaluation.stock_pictures import as_stock_shows, stock_misreads
from vlm_merger.families.encoder import Encoder
from vlm_merger.families.preprocessing import Preprocessing
from vlm_merger.model.errors import UserError
from vlm_merger.model.pictures import viewable
from vlm_merger.model.vlm import VLM
from vlm_merger.support.reuse import key_of
from vlm_merger.support.terminal import log

BATCH_TOKENS = 32_768  # padding included
MODEL_FILES = ["*.safetensors", "*config.json", "*token*.json", "chat_template.*", custom.FILE_NAME]
Picture = str | os.PathLike[str] | Image.Image


class Reply(NamedTuple):
    text: str
    cut: bool  # whether the limit ended it


def picture_of(image: Image.Image) -> Media:
    """Upright and in RGB, as a file of it would be read."""
    buffer = io.BytesIO()
    viewable(image).save(buffer, "BMP")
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
        tokens = preprocessing.sized(size, video_size).encoder().layout(sample).visual
        if tokens <= limit:
            return size
    raise UserError(
        f"Even at {size}×{size} this takes {tokens:,} visual tokens, which is over {limit:,}. "
        "Lower --max-pixels or --max-frames."
    )


def batches(prompts: dict[int, Encoded], size: int) -> list[list[int]]:
    """The prompts' numbers, the longest first."""
    lengths = {number: len(prompt.input_ids) for number, prompt in prompts.items()}
    found: list[list[int]] = []
    for number in sorted(lengths, key=lambda number: -lengths[number]):
        if not found or len(found[-1]) == size or lengths[found[-1][0]] * (len(found[-1]) + 1) > BATCH_TOKENS:
            found.append([])
        found[-1].append(number)
    return found


def usual_dtype(source: ModelSource, device: str | None = None) -> torch.dtype:
    """The model's own, unless the CPU would be ten times slower in it than in float32."""
    on_cpu = device == "cpu" or not torch.cuda.is_available()
    is_fast = source.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return torch.float32 if on_cpu and not is_fast else source.dtype


def files_of(source: ModelSource) -> dict[str, Any]:
    """Whatever in a model's files can change its answers."""
    folder = source.folder(weights=True) if source.checkpoint else model_folder(source.name)
    files = {file.name: file for pattern in MODEL_FILES for file in folder.glob(pattern)}
    if not source.checkpoint:
        return files
    changes = sorted(source.checkpoint.folder.glob("weights-*.safetensors"))
    lora = source.checkpoint.stage.lora
    return files | {"checkpoint": changes, "lora": lora and lora.model_dump()}


@dataclass(eq=False)
class LazyModel:
    """It is loaded only once there is a question that has no kept answer."""

    source: ModelSource
    dtype: torch.dtype
    device: str
    ranks: int  # the processes that share long lists of questions
    cache: FeatureCache | None
    workers: list[Any] = field(default_factory=list)  # the other ranks that have been started

    @cached_property
    def inputs(self) -> str:
        return key_of(files_of(self.source), self.source.size, str(self.dtype))

    @cached_property
    def model(self) -> VLM:
        model = self.source.load(self.dtype).to(self.device).eval()
        if model.dtype == torch.bfloat16 and fast_dtype() != "bfloat16":
            log.print("Warning: this device has no bf16 instructions. --dtype float32 may be many times faster.")
        if self.cache:
            cache_features(model.tower, self.cache)
        # A source's own settings may sample, or penalise repeats.
        preprocessing = self.source.preprocessing
        model.generation_config = GenerationConfig(
            eos_token_id=preprocessing.encoder().end, pad_token_id=preprocessing.tokenizer.pad_token_id
        )
        return model

    def stop_workers(self) -> None:
        while self.workers:
            self.workers.pop().stop()

    def release(self) -> None:
        """Gives its memory back. It is loaded again if it is needed again."""
        self.stop_workers()
        if vars(self).pop("model", None):
            gc.collect()
            torch.cuda.empty_cache()


class Answerer:
    def __init__(
        self,
        source: ModelSource,
        dtype: torch.dtype | None = None,
        device: str | None = None,
        size: int | None = None,
        video_size: int | None = None,
        ranks: int | None = 1,
        cache: FeatureCache | None = None,
        **resolution: Any,
    ) -> None:
        """`ranks` processes share long lists of questions; None is one for each GPU."""
        self.source = source
        self.preprocessing = source.preprocessing.asked(**resolution).sized(size, video_size)
        self.encoder = self.served_encoder()
        gpus = 0 if device == "cpu" else usable_gpus()
        ranks = ranks or gpus or 1
        if 0 < gpus < ranks:
            raise UserError(f"{ranks} ranks need as many GPUs, and this machine has {gpus}.")
        device = device or ("cuda" if gpus else "cpu")
        self.lazy = LazyModel(source, dtype or usual_dtype(source, device), device, ranks, cache)

    @property
    def model(self) -> VLM:
        return self.lazy.model

    @property
    def inputs(self) -> list[Any]:
        return [self.lazy, self.preprocessing.pixels, self.encoder.size_of]

    def at(self, **resolution: Any) -> "Answerer":
        """The same weights, with some fields of the resolution changed."""
        other = copy(self)
        other.preprocessing = self.preprocessing.at(**resolution)
        other.encoder = other.served_encoder()
        return other

    def served_encoder(self) -> Encoder:
        """It reads pictures as the model's processor will, once the model is served."""
        encoder = self.preprocessing.encoder()
        if self.source.keeps_stock_processor(encoder.resolution):
            encoder.show = as_stock_shows
        return encoder

    def misread(self, sample: Sample, roots: Roots) -> bool:
        return self.encoder.show is as_stock_shows and stock_misreads(sample, roots)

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

    def reply(self, prompts: Sequence[Encoded], limits: Sequence[int], decoder: Decoder | None = None) -> list[Reply]:
        """Each prompt has its own limit, in tokens. A `decoder` that is given again knows the pictures it has seen."""
        limits = [min(limit, self.room_after(prompt)) for prompt, limit in zip(prompts, limits, strict=True)]
        answers = (decoder or self.decoder()).write(prompts, limits)
        return [Reply(self.encoder.written(ids), self.encoder.end not in ids) for ids in answers]

    @torch.inference_mode()
    def generate(self, prompts: Sequence[Encoded], max_new_tokens: int) -> list[str]:
        """Through transformers' own loop, which is the reference and what prefill times are measured on."""
        inputs = {key: value.to(self.model.device) for key, value in self.preprocessing.model_inputs(prompts).items()}
        written = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        return [self.encoder.written(ids) for ids in written[:, inputs["input_ids"].shape[1] :].tolist()]

    def decoder(self) -> Decoder:
        return Decoder(self.model, self.source.family, self.preprocessing, self.encoder.end)

    def answer_group(self, questions: list[Question], batch_size: int) -> list[Outcome]:
        """Each picture is decoded once and passes the ViT once, and prompts of like length share a batch."""
        shared = SharedMedia(self.encoder)
        prompts: dict[int, Encoded] = {}
        outcomes: dict[int, Outcome] = {}
        for number, question in enumerate(questions):
            try:
                prompt = shared.encode(question)
                self.room_after(prompt)
                prompts[number] = prompt
            except BadRow as fault:
                outcomes[number] = Outcome(fault=fault)
        decoder = self.decoder() if prompts else None
        for batch in batches(prompts, batch_size):
            try:
                replies = self.reply([prompts[n] for n in batch], [questions[n].limit for n in batch], decoder)
            except torch.OutOfMemoryError:
                raise UserError(f"{self.model.device} ran out of memory. Lower --batch-size or --max-pixels.") from None
            for number, reply in zip(batch, replies, strict=True):
                outcomes[number] = Outcome(reply.text, reply.cut, prompts[number].visual_tokens)
        return [outcomes[number] for number in range(len(questions))]


class Holder:
    """Keeps one model in memory at a time."""

    held: Answerer | None = None

    def hold(self, answerer: Answerer | None) -> None:
        if self.held and not (answerer and answerer.lazy is self.held.lazy):
            self.held.lazy.release()
        self.held = answerer
