"""How far one model's next-token distribution lies from another's, along a set's answers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_merger.data.media import Reader
from vlm_merger.data.sample import BadRow
from vlm_merger.data.store import Row
from vlm_merger.evaluation.answering import Answerer


@torch.inference_mode()
def answer_states(answerer: Answerer, rows: Sequence[Row]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each row, its answers' tokens [A] and the hidden states that predict them, [A,h]."""
    encoder, model = answerer.encoder, answerer.model
    for row in rows:
        with suppress(BadRow):  # `evaluate` names those
            encoded = encoder.encode(encoder.layout(row.sample), Reader(row.roots, show=encoder.show))
            inputs = answerer.preprocessing.model_inputs([encoded])
            output = model.model(**{key: value.to(model.device) for key, value in inputs.items()}, use_cache=False)
            yield encoded.input_ids[encoded.supervised], output.last_hidden_state[0, :-1].cpu()[encoded.supervised[1:]]


class Reference:
    """Keeps hidden states and the head, which are far smaller than the logits."""

    def __init__(self, answerer: Answerer, rows: Sequence[Row]) -> None:
        self.answerer, self.rows = answerer, rows
        self.states: list[tuple[Tensor, Tensor]] | None = None

    @property
    def inputs(self) -> Answerer:
        return self.answerer

    def read_states(self, other: Answerer) -> list[tuple[Tensor, Tensor]]:
        """One model is in memory at a time."""
        if self.states is None:
            is_another = other.lazy is not self.answerer.lazy
            if is_another:
                other.lazy.release()
            self.head = self.answerer.model.lm_head
            self.states = list(answer_states(self.answerer, self.rows))
            if is_another:
                self.answerer.lazy.release()
        return self.states

    def divergence(self, other: Answerer) -> float | None:
        """KL(reference ‖ other) in nats a token. None where the two have other vocabularies."""
        states, total = self.read_states(other), 0.0
        if self.head.out_features != other.model.lm_head.out_features or not states:
            return None
        for (tokens, ours), (their_tokens, theirs) in zip(states, answer_states(other, self.rows), strict=True):
            if not tokens.equal(their_tokens):
                return None
            log_p, log_q = log_probabilities(self.head, ours), log_probabilities(other.model.lm_head, theirs)
            total += F.kl_div(log_q, log_p, reduction="sum", log_target=True).item()
        return total / sum(len(tokens) for tokens, _ in states)


@torch.inference_mode()
def log_probabilities(head: torch.nn.Linear, states: Tensor) -> Tensor:
    """[A,h] → [A,vocabulary]."""
    return head(states.to(head.weight.device)).float().log_softmax(-1)
