"""Reading a chat completions response: its errors, completions and token counts."""

import math
import re
from typing import Any, Literal

import httpx

from gprm_jax.generate.endpoint.client import Address, Json, retry_after
from gprm_jax.generate.endpoint.retry import CallFailed
from gprm_jax.generate.generator import Completion, Request, Token

# Servers' values of `finish_reason`. Any other, such as "abort" or "content_filter", is no answer.
_FINISHED = (
    *("stop", "stopped", "stop_sequence", "stop_token", "stop_word", "eos", "eos_token"),
    *("end", "end_turn", "end_of_turn", "end_of_text", "endoftext"),
    *("complete", "completed", "done", "finish", "finished"),
)
_CUT_OFF = ("length", "max_length", "max_tokens", "max_output_tokens", "model_length")


def answer_in(reply: httpx.Response, address: Address) -> Json:
    """Return a response's JSON, which has choices, or raise the error that it reports."""
    if reply.is_error:
        raise address.error(reply.status_code, reply.text, retry_after(reply))
    try:
        answer = reply.json()
    except (ValueError, RecursionError):
        answer = None
    if not isinstance(answer, dict):
        raise CallFailed("unreadable reply", address.quote(reply.text))
    # A gateway may send status 200 before the model fails, and the real status in the body.
    error = answer.get("error") or _error_of_all(answer.get("choices"))
    said = error or answer
    if isinstance(said, dict) and re.fullmatch(r"[45]\d\d", str(said.get("code"))):
        raise address.error(int(said["code"]), said)
    if error or not answer.get("choices"):
        raise CallFailed("error in the reply" if error else "no choices", address.quote(said))
    return answer


def completions_in(answer: Json, request: Request) -> list[Completion]:
    """Return the completions in a server's response, or raise `CallFailed` if there are none.

    Only choices that the model finished, or that reached the token limit, count.
    """
    choices = answer["choices"] if isinstance(answer["choices"], list) else []
    completions, flaw = [], CallFailed("unreadable reply")
    for choice in choices:
        try:
            completions.append(_completion(choice, request, tokens_spent(answer)[1] / len(choices)))
        except CallFailed as failed:
            flaw = failed
        except (KeyError, TypeError, AttributeError):
            flaw = CallFailed("unreadable reply")
    if not completions:
        raise flaw
    return completions[: request.n]


def tokens_spent(answer: Json) -> tuple[int, int]:
    """Return a response's prompt and completion token counts, or zeros if it reports none."""
    try:
        return int(answer["usage"]["prompt_tokens"]), int(answer["usage"]["completion_tokens"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return 0, 0


def _error_of_all(choices: Any) -> Any:
    """Return the first choice's error if every choice has one."""
    listed = choices if choices and isinstance(choices, list) else [None]
    errors = [isinstance(choice, dict) and choice.get("error") for choice in listed]
    return all(errors) and errors[0]


def _completion(choice: Json, request: Request, mean_length: float) -> Completion:
    """Read one choice. `mean_length` is the tokens per choice, by the server's count."""
    said = str(choice.get("finish_reason") or "").lower()
    if choice.get("error") or said not in ("", *_FINISHED, *_CUT_OFF):
        raise CallFailed("aborted reply", f"finish_reason {said[:30]!r}")
    # Without a reason, only the count shows that an answer was cut off.
    is_cut_off = said in _CUT_OFF if said else mean_length >= request.max_new_tokens
    text = _text(choice["message"])
    is_missing = text is None if said else not text
    if is_missing and not is_cut_off:  # hidden reasoning can use up the limit and leave no text
        raise CallFailed("null content")
    reason: Literal["stop", "length"] = "length" if is_cut_off else "stop"
    # Some servers repeat the prefix, and some keep or ignore a stop string.
    text = (text or "").removeprefix(request.prefix)
    if ends := [text.find(stop) for stop in request.stops if stop in text]:
        text, reason = text[: min(ends)], "stop"
    return Completion(text.encode(errors="replace").decode(), reason, tokens=_tokens(choice))


def _text(message: Json) -> str | None:
    """Return a message's text without its reasoning parts, or None if it has no text."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, str):
            texts.append(part)
        elif part.get("type", "text") in ("text", "output_text"):
            texts.append(part["text"])
    return "".join(texts) if texts else None


def _tokens(choice: Json) -> tuple[Token, ...]:
    """Return a choice's tokens, or none if it has no readable log-probabilities."""
    try:
        return tuple(map(_token, choice["logprobs"]["content"]))
    except (KeyError, TypeError, ValueError, AttributeError):
        return ()


def _token(entry: Json) -> Token:
    alternatives = {
        str(other["token"]): min(float(other["logprob"]), 0)
        for other in [*(entry.get("top_logprobs") or ()), entry]
        # JSON has no infinity, so servers write null for it.
        if other["logprob"] is not None and math.isfinite(other["logprob"])
    }
    return Token(str(entry["token"]), alternatives)
