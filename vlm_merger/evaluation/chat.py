"""One conversation, whose answers arrive as they are written."""

from collections.abc import Callable, Iterator

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import Sample, Turn
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.decoding import likeliest
from vlm_merger.evaluation.questions import Question, SharedMedia
from vlm_merger.support.settings import Settings

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # a token may end inside a character


class Sampling(Settings):
    """With none of the first three, answers are greedy."""

    temperature: NonNegativeFloat | None = None  # 1 where only top_p or top_k is given
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: PositiveInt | None = None
    seed: int | None = Field(None, ge=0, lt=2**63)

    def chooser(self) -> Callable[[Tensor], Tensor]:
        if self.temperature == 0 or not (self.temperature or self.top_p or self.top_k):
            return likeliest
        generator = None if self.seed is None else torch.Generator().manual_seed(self.seed)

        def choose(logits: Tensor) -> Tensor:
            scores = logits.cpu().double() / (self.temperature or 1)
            scores = TopKLogitsWarper(self.top_k)(None, scores) if self.top_k else scores
            scores = TopPLogitsWarper(self.top_p)(None, scores) if self.top_p else scores
            return torch.multinomial(scores.softmax(-1), 1, generator=generator).squeeze(1).to(logits.device)

        return choose


def with_system(sample: Sample, system: str | None) -> Sample:
    return Sample([Turn("system", [system]), *sample.turns], sample.media) if system else sample


class Conversation:
    """Its pictures pass the ViT once, however many turns follow."""

    def __init__(self, answerer: Answerer, system: str | None = None, sampling: Sampling | None = None) -> None:
        self.encoder = answerer.encoder
        self.decoder = answerer.decoder()
        self.media = SharedMedia(answerer.encoder)
        self.room_after = answerer.room_after
        self.history = with_system(Sample([]), system)
        self.choose = sampling.chooser() if sampling else likeliest
        self.cut = False  # whether the limit ended the last answer

    def reply(self, question: Sample, limit: int) -> Iterator[str]:
        """The answer, piece by piece. One that is not read to its end does not join the history."""
        asked = Sample(self.history.turns + question.turns, self.history.media + question.media)
        prompt = self.media.encode(Question(asked, Roots(), limit))
        limit = min(limit, self.room_after(prompt))
        text = ""
        for (tokens,) in self.decoder.steps([prompt], [limit], self.choose):
            self.cut = self.decoder.end not in tokens
            written = self.encoder.written(tokens)
            if self.cut and len(tokens) < limit:
                written = written.rstrip(UNFINISHED).rstrip()
            if len(written) > len(text):
                yield written[len(text) :]
                text = written
        self.history = Sample([*asked.turns, Turn("assistant", [text])], asked.media)
