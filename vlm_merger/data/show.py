"""A sample as the model receives it."""

from itertools import groupby
from typing import Any

from rich.text import Text
from transformers import PreTrainedTokenizerFast

from vlm_merger.data.encoding import TEXT, Encoded


def runs(encoded: Encoded, tokenizer: PreTrainedTokenizerFast) -> list[tuple[str, bool]]:
    """Pieces of text and whether each is supervised. A run of visual tokens is shown once, with its length."""
    tokens = zip(encoded.input_ids.tolist(), encoded.types.tolist(), encoded.supervised.tolist(), strict=True)
    pieces = []
    for (kind, supervised), run in groupby(tokens, lambda token: token[1:]):
        ids = [token[0] for token in run]
        text = tokenizer.decode(ids if kind == TEXT else ids[:1], clean_up_tokenization_spaces=False)
        pieces.append((text if kind == TEXT else f"{text}×{len(ids)}", supervised))
    return pieces


def marked(encoded: Encoded, tokenizer: PreTrainedTokenizerFast) -> Text:
    """Supervised text stands in ⟦ ⟧, so that the mark survives in a log file."""
    return Text.assemble(*((f"⟦{text}⟧", "bold green") if loss else text for text, loss in runs(encoded, tokenizer)))


def summary(encoded: Encoded, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    pieces = runs(encoded, tokenizer)
    return {
        "tokens": len(encoded.input_ids),
        "visual_tokens": encoded.visual_tokens,
        "supervised_tokens": int(encoded.supervised.sum()),
        "supervised": "".join(text for text, supervised in pieces if supervised),
        "grids": encoded.grids,
        "timestamps": [time for video in encoded.timestamps for time in video],
        "text": "".join(text for text, _ in pieces),
    }
