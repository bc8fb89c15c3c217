"""A stock setting as a transformers call and as a vLLM command, for the user's own model."""

import json
import shlex
from collections.abc import Sequence

from vlm_merger.data.sample import Media
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.reports.sweep import Usage


def usage_of(answerer: Answerer, media: Sequence[Media]) -> Usage | None:
    """None for a training run, which neither library opens."""
    source, settings = answerer.source, answerer.preprocessing.stock_settings(media)
    if source.checkpoint or not settings:
        return None
    name, revision = source.place
    arguments = repr(name) + (f", revision={revision!r}" if revision else "")
    lines = ["from transformers import AutoProcessor", "", f"processor = AutoProcessor.from_pretrained({arguments})"]
    lines += [f"processor.{attribute} = {value!r}" for attribute, value in settings.processor.items()]

    flags = dict(settings.vllm)
    if "enable_thinking" in answerer.encoder.template.source:  # it was scored without
        flags["--default-chat-template-kwargs"] = {"enable_thinking": False}
    words = ["vllm", "serve", name, *(["--revision", revision] if revision else [])]
    words += [word for flag, value in flags.items() for word in (flag, json.dumps(value))]
    return Usage(transformers="\n".join(lines), vllm=shlex.join(words) if settings.vllm else None)
