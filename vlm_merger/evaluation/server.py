"""A model behind an OpenAI-compatible server, which is asked through the official client."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from vlm_merger.data.sample import BadRow
from vlm_merger.evaluation.messages import messages_of
from vlm_merger.evaluation.questions import Outcome, Question
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import log

KEY = "OPENAI_API_KEY"
NO_KEY = "none"  # the client insists on one
REFUSED, NO_ANSWER = "refused by the server", "no answer from the server"  # a `BadRow`'s reasons
ABOUT_ONE_REQUEST = (400, 413, 422)  # HTTP statuses
ABOUT_EVERY_REQUEST = (401, 403, 404, 405)
CHECKED_ANSWERS, CHECKED_CHARACTERS = 3, 40  # later words may differ with what else the server has in its batch


def base_url(url: str) -> str:
    """The errors do not repeat the URL, which may hold a key."""
    try:
        parts = urlsplit(url)
        is_whole = parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        is_whole = False
    if not is_whole:
        raise UserError("The server's URL must look like http://localhost:8000/v1.")
    if parts.username is not None or parts.query or parts.fragment:
        raise UserError(f"The server's URL is written into results, so it takes no login or query. Set {KEY}.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


class Server:
    def __init__(self, url: str, model: str | None = None) -> None:
        """Without a name, `model` is the only one that the server lists."""
        from openai import OpenAI  # it takes a second to import

        self.url = base_url(url)
        key = os.environ.get(KEY, "").strip()
        if not (key.isascii() and key.isprintable()):  # the client's own error would quote it
            raise UserError(f"{KEY} has a character that cannot be sent in a header.")
        self.client = OpenAI(base_url=self.url, api_key=key or NO_KEY)
        listed = self.models()
        if not model and len(listed) != 1:
            names = f"lists {', '.join(list(listed)[:20])}" if listed else "lists no model"
            raise UserError(f"{self.url} {names}. Name one with --served-model.")
        self.model = model or next(iter(listed))
        self.root = listed.get(self.model)  # the folder that vLLM loaded, whatever name it is served by

    @property
    def inputs(self) -> list[Any]:
        """All that a server tells of itself. `require_unchanged` looks for the rest."""
        return [self.url, self.model, self.root]

    def hide_key(self, text: str) -> str:
        """A server may quote it in an error, also with backslashes added."""
        quoted = r"\\*".join(map(re.escape, self.client.api_key))
        return text if self.client.api_key == NO_KEY else re.sub(quoted, f"[{KEY}]", text)

    def called(self, request: Callable[[], Any]) -> Any:
        """Raises `BadRow` where other requests may yet succeed."""
        from openai import APIError

        try:
            return request()
        except (APIError, ValueError) as error:  # the latter for a body that is not the JSON that it claims to be
            status, body = getattr(error, "status_code", None), getattr(error, "body", None)
            said = body.get("message", body) if isinstance(body, dict) else body
            cause = self.hide_key(f"status {status}: {said or error}" if status else str(error.__cause__ or error))
        # Out here, the client's error and its headers are no part of the traceback.
        if status in ABOUT_EVERY_REQUEST:
            advice = f"Set {KEY} to its key." if status in (401, 403) else "Check the URL and --served-model."
            raise UserError(f"{self.url} answered with {cause:.300}\n{advice}")
        raise BadRow(REFUSED if status in ABOUT_ONE_REQUEST else NO_ANSWER, cause)

    def models(self) -> dict[str, str | None]:
        """Their names and roots. Some servers have no such list."""
        from openai import NotFoundError

        def listing() -> Any:
            try:
                return self.client.get("/models", cast_to=object)
            except NotFoundError:
                return {}

        try:
            return {str(model["id"]): model.get("root") for model in self.called(listing)["data"]}
        except BadRow as fault:
            raise UserError(f"{self.url}: {fault}") from None
        except (KeyError, TypeError):
            return {}

    def answer(self, question: Question) -> Outcome:
        """Greedy, as far as the server's own defaults allow."""
        try:
            messages: Any = messages_of(question)
            options: Any = {"model": self.model, "max_tokens": question.limit, "temperature": 0}
            return outcome_of(self.called(lambda: self.client.chat.completions.create(messages=messages, **options)))
        except BadRow as fault:
            return Outcome(fault=fault)

    def require_unchanged(self, answered: Sequence[tuple[Question, Outcome]]) -> None:
        """Asks the longest few again. A server that is started with other flags keeps its URL and its model's name."""
        longest = sorted(answered, key=lambda pair: -pair[1].tokens)[:CHECKED_ANSWERS]
        log.print(f"Asking {len(longest)} of the answered questions again, to see that the server is the same.")
        pairs = [(before, self.answer(question)) for question, before in longest]
        for _, now in pairs:
            if is_missed(now):
                raise UserError(f"{self.url}: {now.fault}")
        reworded = sum(before.text[:CHECKED_CHARACTERS] != now.text[:CHECKED_CHARACTERS] for before, now in pairs)
        if 2 * reworded > len(pairs) or any(now.fault or now.tokens != before.tokens for before, now in pairs):
            raise UserError(
                f"{self.url} no longer gives the answers that it gave, so its model or its settings have changed. "
                "Choose another --out."
            )


def is_missed(outcome: Outcome) -> bool:
    """Whether the server failed, which says nothing of the question or of the model."""
    return outcome.fault is not None and outcome.fault.reason == NO_ANSWER


def require_answered(server: Server, outcomes: Sequence[Outcome]) -> None:
    """For a score, in which the server's failures would pass for wrong answers."""
    missed = [outcome.fault for outcome in outcomes if is_missed(outcome)]
    if missed:
        counted = f"{len(missed):,} of {len(outcomes):,} questions"
        raise UserError(f"{server.url} failed on {counted} ({missed[0]}). The same command asks those again.")
    if all(outcome.fault for outcome in outcomes):
        raise UserError(f"{server.url} answered none of the questions. The first was {outcomes[0].fault}")


def outcome_of(reply: Any) -> Outcome:
    """The client checks nothing in a reply."""
    try:
        choice = reply.choices[0]
        text, ending = (choice.message.content or "").strip(), choice.finish_reason
    except (AttributeError, IndexError, TypeError):
        raise BadRow(NO_ANSWER, "its reply is no chat completion") from None
    if ending in ("abort", "error", "content_filter"):
        raise BadRow(REFUSED if ending == "content_filter" else NO_ANSWER, f"its finish_reason is {ending}")
    return Outcome(text, ending == "length", getattr(reply.usage, "prompt_tokens", None) or 0)
