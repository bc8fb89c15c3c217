"""`load`, and the model that it returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vlm_merger.api.arguments import (
    Dtype,
    PathArgument,
    caps_of,
    given,
    is_url,
    path_of,
    plain,
    require_positive,
    several,
    torch_dtype,
)
from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.checkpoints.loading import ModelSource, merger_name
from vlm_merger.data.media_files import Roots
from vlm_merger.evaluation import each
from vlm_merger.evaluation.answering import Answerer, Picture, question_about
from vlm_merger.evaluation.chat import Conversation, Sampling, with_system
from vlm_merger.evaluation.questions import Question
from vlm_merger.evaluation.server import Server
from vlm_merger.model.errors import UserError
from vlm_merger.support.settings import validate
from vlm_merger.support.terminal import log

Pictures = Picture | Sequence[Picture]
Videos = PathArgument | Sequence[PathArgument]


class Chat(Conversation):
    """Each question follows the earlier ones, and their answers."""

    def stream(
        self, question: str, images: Pictures = (), videos: Videos = (), max_new_tokens: int = 256
    ) -> Iterator[str]:
        require_positive(max_new_tokens=max_new_tokens)
        return self.reply(question_about(question, several(images), several(videos)), max_new_tokens)

    def ask(self, question: str, images: Pictures = (), videos: Videos = (), max_new_tokens: int = 256) -> str:
        return "".join(self.stream(question, images, videos, max_new_tokens))


class Loaded:
    answerer: Answerer | Server

    def ask_each(
        self,
        question: str,
        folder: PathArgument,
        out: PathArgument | None = None,
        *,
        max_new_tokens: int = 256,
        system: str | None = None,
        batch_size: int = 16,
    ) -> list[each.FileAnswer]:
        """About every picture and video below `folder`. With `out`, a .jsonl or .csv file, the same call resumes."""
        require_positive(max_new_tokens=max_new_tokens, batch_size=batch_size)
        home, asked = path_of(folder), each.ForEach(question, system, max_new_tokens)
        if out:
            return each.answer_into(self.answerer, home, asked, batch_size, path_of(out))
        outcomes = each.answer_files(self.answerer, home, each.files_in(home), asked, batch_size)
        return [each.row_of(name, outcome) for name, outcome in outcomes.items()]


@dataclass(repr=False)
class Model(Loaded):
    """`options` are those of `chat`."""

    answerer: Answerer

    def __repr__(self) -> str:
        source, model = self.answerer.source, self.answerer.model
        what = f"{source.family.title}, {merger_name(source.config)}, {model.num_parameters():,} parameters"
        return f"{source.name}: {what}, {str(model.dtype).removeprefix('torch.')} on {model.device}"

    def chat(
        self,
        system: str | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> Chat:
        """Answers are greedy unless `temperature`, `top_p` or `top_k` is given."""
        sampling = validate(Sampling, given(temperature=temperature, top_p=top_p, top_k=top_k, seed=seed), "sampling")
        return Chat(self.answerer, system, sampling)

    def ask(
        self, question: str, images: Pictures = (), videos: Videos = (), max_new_tokens: int = 256, **options: Any
    ) -> str:
        return self.chat(**options).ask(question, images, videos, max_new_tokens)

    def stream(
        self, question: str, images: Pictures = (), videos: Videos = (), max_new_tokens: int = 256, **options: Any
    ) -> Iterator[str]:
        return self.chat(**options).stream(question, images, videos, max_new_tokens)


@dataclass(repr=False)
class ServedModel(Loaded):
    answerer: Server

    def __repr__(self) -> str:
        return f"{self.answerer.model}, served at {self.answerer.url}"

    def ask(
        self,
        question: str,
        images: Pictures = (),
        videos: Videos = (),
        max_new_tokens: int = 256,
        system: str | None = None,
    ) -> str:
        require_positive(max_new_tokens=max_new_tokens)
        sample = with_system(question_about(question, several(images), several(videos)), system)
        outcome = self.answerer.answer(Question(sample, Roots(), max_new_tokens))
        if outcome.fault:
            raise outcome.fault
        if outcome.cut:
            log.print(f"The answer was cut at {max_new_tokens:,} tokens.")
        return outcome.text


def open_answerer(
    model: PathArgument,
    *,
    dtype: Dtype | None = None,
    device: str | None = None,
    size: int | None = None,
    video_size: int | None = None,
    max_pixels: int | None = None,
    max_frames: int | None = None,
    fps: float | None = None,
    boldness: int | None = None,
    ranks: int | None = 1,
    trust_remote_code: bool = False,
    cache: FeatureCache | None = None,
) -> Answerer:
    """It reads no weights until a question has no kept answer."""
    require_positive(ranks=ranks)
    caps = caps_of(max_pixels, max_frames, fps, boldness)
    source = ModelSource(plain(model), trust_remote_code)
    return Answerer(source, torch_dtype(dtype), device, size, video_size, ranks, cache, **caps)


def open_server(url: str, served_model: str | None = None, trust_remote_code: bool = False, **options: Any) -> Server:
    flags = ", ".join(f"--{name.replace('_', '-')}" for name in given(**options))
    if flags:
        raise UserError(f"A server has its own settings, so {flags} cannot go with a URL.")
    return Server(url, served_model)


def load_lazily(model: PathArgument, served_model: str | None = None, **options: Any) -> Model | ServedModel:
    """As `load`, without reading any weights yet."""
    if is_url(model):
        return ServedModel(open_server(str(model), served_model, **options))
    if served_model:
        raise UserError("--served-model goes with a server's URL.")
    return Model(open_answerer(model, **options))


def load(model: PathArgument, **options: Any) -> Model | ServedModel:
    """A model's folder, a run, a checkpoint or a hub id, with the options of `open_answerer`; or a server's URL.

    `ranks` processes share long jobs; None is one for each GPU.
    """
    opened = load_lazily(model, **options)
    if isinstance(opened, Model):
        _ = opened.answerer.model  # so that bad weights are refused here
    return opened
