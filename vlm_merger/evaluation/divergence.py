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
            encoded = encoder.encode(encoder.layout(row.sample), Reader(row.roots))
            inputs = answerer.preprocessing.model_inputs([encoded])
            output = model.model(**{key: value.to(model.device) for key, value in inputs.items()}, use_cache=False)
            yield encoded.input_ids[encoded.supervised], output.last_hidden_state[0, :-1].cpu()[encoded.supervised[1:]]


class Reference:
    """Keeps hidden states and the head, which are far smaller than the logits."""

    def __init__(self, answerer: Answerer, rows: Sequence[Row]) -> None:
        self.rows, self.head, self.states = rows, answerer.model.lm_head, list(answer_states(answerer, rows))

    @torch.inference_mode()
    def divergence(self, other: Answerer) -> float | None:
        """KL(reference ‖ other) in nats a token. None where the two have other vocabularies."""
        heads, total = (self.head, other.model.lm_head), 0.0
        if heads[0].out_features != heads[1].out_features or not self.states:
            return None
        for (tokens, ours), (their_tokens, theirs) in zip(self.states, answer_states(other, self.rows), strict=True):
            if not tokens.equal(their_tokens):
                return None
            log_p, log_q = (
                head(states.to(head.weight.device)).float().log_softmax(-1)
                for head, states in zip(heads, (ours, theirs), strict=True)
            )
            total += F.kl_div(log_q, log_p, reduction="sum", log_target=True).item()
        return total / sum(len(tokens) for tokens, _ in self.states)
