"""The client for an OpenAI-compatible server: its address, retry policy and failures."""

import json
import os
import random
import re
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import httpx
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from gprm_jax.errors import GprmError, InputError
from gprm_jax.settings import Settings

Json = dict[str, Any]

_PREFIX = "GPRM_ENDPOINT_"
_KEY_VARIABLE = "GPRM_API_KEY"
_OPENAI = re.compile(r"https://([a-z]+\.)?api\.openai\.com/")
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_LONGEST_WAIT, _LONGEST_BACKOFF = 120, 60
# How servers say that a prompt does not fit, which no other choice of fields would mend.
TOO_LONG = re.compile("context[ _](length|size|window)|too long|too many tokens", re.IGNORECASE)


class CallFailed(Exception):
    """The failure of one call to the server, which a retry may or may not mend."""

    def __init__(self, kind: str, detail: str = "", wait: float | None = 0) -> None:
        """Record a failure. `wait` is the least seconds before a retry, or None for no retry."""
        super().__init__(f"{kind} ({detail})" if detail else kind)
        self.kind, self.wait = kind, wait


class Refused(CallFailed):
    """A refusal of a request, which an unsupported field may have caused."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail, wait=None)


class Patience(Settings):
    """An endpoint's concurrency, timeout and retry policy, read from `GPRM_ENDPOINT_*`."""

    concurrency: PositiveInt = 16
    timeout: PositiveFloat = 600  # seconds without a byte
    retries: NonNegativeInt = 5
    backoff: NonNegativeFloat = 1  # seconds before the first retry, doubled for each later one

    def pause(self, retries: int) -> float:
        """Return the seconds to wait after `retries` retries, with jitter."""
        return min(self.backoff * 2**retries, _LONGEST_BACKOFF) * random.uniform(0.5, 1)


class Address:
    """A server and one of its models, written as `https://host/v1#model`.

    The model may be left out if the server has only one.
    """

    def __init__(self, name: str) -> None:
        self.url, _, self._named_model = name.partition("#")
        try:
            parts = urlsplit(self.url)
            is_plain = parts.hostname and parts.port != 0 and not ("@" in self.url or parts.query)
        except ValueError:
            is_plain = False
        if not is_plain:  # the message does not quote the URL, which may hold an API key
            raise InputError(
                "An endpoint looks like https://host/v1#model, without a user name or a query. "
                f"Put its key in {_KEY_VARIABLE}."
            )
        host = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
        path = parts.path.rstrip("/")
        self.url = f"{parts.scheme}://{host}{(path or '/v1').removesuffix('/chat/completions')}"
        is_openai = bool(_OPENAI.match(self.url))
        variables = ["OPENAI_API_KEY", _KEY_VARIABLE] if is_openai else [_KEY_VARIABLE]
        self._key = next(filter(None, map(os.environ.get, variables)), "").strip()
        self.headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        for header, variable in _OPENAI_HEADERS.items() if is_openai else ():
            if value := os.environ.get(variable):
                self.headers[header] = value
        self.patience = Patience.from_environment(_PREFIX)

    @cached_property
    def client(self) -> httpx.Client:
        """The HTTP client. OpenAI's own is not used: it sends an account's details to any host."""
        return httpx.Client(
            base_url=self.url,
            headers=self.headers,
            timeout=self.patience.timeout,
            limits=httpx.Limits(max_connections=None),
            follow_redirects=True,
        )

    @cached_property
    def short_name(self) -> str:
        """The model's name on the server, which is asked for it if the address names no model."""
        return self._named_model or str(self._only_model["id"])

    @property
    def served_judge(self) -> Json | None:
        """What the server says about its judge if it is `gprm serve`, and otherwise None."""
        return None if self._named_model else self._only_model.get("gprm")

    @cached_property
    def _only_model(self) -> Json:
        try:
            listed = self.client.get("/models").raise_for_status().json()
            names = [str(model["id"]) for model in listed["data"]]
        except Exception as error:  # the server may answer anything
            raise GprmError(
                f"{self.url} did not list its models ({self.quote(error)}). Check the address "
                f"and {_KEY_VARIABLE}, or name the model: {self.url}#MODEL."
            ) from None
        if len(names) != 1:
            some = ", ".join(names[:8])
            raise InputError(f"Name one of the server's models, as in {self.url}#MODEL: {some}")
        return listed["data"][0]

    def fingerprint(self) -> str:
        """Identify the model by its address and name, since an endpoint's weights are unknown.

        `gprm serve` gives the fingerprint of its weights, so it may move to another address.
        """
        served = self.served_judge
        return served["model"] if served else f"endpoint {self.url}#{self.short_name}"

    def quote(self, said: object) -> str:
        """Return a server's message as one short line, without the API key that some echo."""
        text = str(said).replace(self._key, "[key]") if self._key else str(said)
        return " ".join(text.split())[:300]

    def post(self, body: Json) -> Json:
        """Make one chat completions call and return its JSON response, which has choices.

        This raises `CallFailed` if the call fails, and `GprmError` if every call would.
        """
        try:
            reply = self.client.post("/chat/completions", json=body)
        except httpx.TimeoutException:
            raise CallFailed("time-out") from None
        except httpx.RequestError as error:
            raise CallFailed("no connection", self.quote(error)) from None
        if reply.is_error:
            wait = retry_seconds(reply.headers.get("retry-after"))
            raise self._failure(reply.status_code, reply.text, body, wait)
        raw = reply.content
        try:
            answer = json.loads(raw)
        except (ValueError, RecursionError):
            answer = None
        if not isinstance(answer, dict):
            raise CallFailed("unreadable reply", self.quote(raw.decode(errors="replace")))
        # A gateway may send status 200 before the model fails, and the real status in the body.
        reported = _error_in(answer)
        if status := _status_in(reported or answer):
            raise self._failure(status, reported or answer, body)
        if reported:
            raise CallFailed("error in the reply", self.quote(reported))
        if not answer.get("choices"):  # the reason may stand under any key
            raise CallFailed("no choices", self.quote(answer))
        return answer

    def _failure(self, status: int, message: object, body: Json, wait: float = 0) -> Exception:
        """Return the exception for the error status that a request's `body` got."""
        said = self.quote(message)
        if status == 403 and "logprobs" in body:  # how OpenAI's reasoning models refuse that field
            return Refused("status 403", f"logprobs: {said}")
        if status in (401, 402, 403, 404, 405):
            return GprmError(
                f"{self.url} answered {status}: {said}. Check the address, the model's name and "
                f"{_KEY_VARIABLE}."
            )
        if status in (400, 422) and not TOO_LONG.search(said):
            return Refused(f"status {status}", said)
        may_pass = status in (408, 409, 429) or status >= 500
        return CallFailed(f"status {status}", said, wait if may_pass else None)


def _error_in(answer: Json) -> Any:
    """Return the error that a response reports for itself or for all its choices, or else None."""
    if error := answer.get("error"):
        return error
    choices = answer.get("choices")
    if not (choices and isinstance(choices, list)):
        return None
    errors = [isinstance(choice, dict) and choice.get("error") for choice in choices]
    return errors[0] if all(errors) else None


def _status_in(error: Any) -> int | None:
    """Return an error's code if that is an HTTP error status, or else None."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if re.fullmatch(r"[45]\d\d", code) else None


def retry_seconds(retry_after: str | None) -> float:
    """Return a Retry-After header's seconds, capped, or 0 if it is missing or not a number."""
    is_number = re.fullmatch(r"\d+(\.\d+)?", retry_after or "")
    return min(float(is_number[0]), _LONGEST_WAIT) if is_number else 0
