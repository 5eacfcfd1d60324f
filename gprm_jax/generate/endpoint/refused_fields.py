"""Finding out by trial which optional fields of a request a server refuses.

A refusal may be due to a field, to the prompt or to chance. A trial leaves fields out until the
server answers, and then puts them back. A field is guilty only if its return is refused again.
"""

import logging
import re
import threading
from collections.abc import Callable, Collection

from gprm_jax.generate.endpoint.chat_api import OPTIONAL_FIELDS, optional_fields, without
from gprm_jax.generate.endpoint.client import Json, Refused
from gprm_jax.generate.generator import Completion

log = logging.getLogger(__name__)

# A function that posts a body, and returns its completions or raises `CallFailed`.
Send = Callable[[Json], list[Completion]]

# A field that the server has accepted may be guilty for one prompt only, or seem so by chance. It
# is still sent after this many guilty verdicts in a row.
_PARDONS = 2

# What the user must know about going without a field.
_CONSEQUENCES = {
    "reasoning_effort": " If the model thinks, its thinking counts against max_new_tokens.",
    "logprobs": " p_correct is then a share of votes, and no probability.",
    "temperature": " The server then samples at its own temperature, so answers may vary.",
    "max_tokens": " max_completion_tokens takes its place.",
}


class RefusedFields:
    """The optional fields that one server refuses, as far as trials have shown."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._pardons = dict.fromkeys(OPTIONAL_FIELDS, 0)  # below zero, a field is not sent
        self._has_tried_in_vain = False  # whether some request was refused whatever its fields
        self._reported = set[str]()
        self._trial = threading.Lock()

    def send_without(self, body: Json, send: Send) -> list[Completion]:
        """Send `body` without the fields that the server refuses, which may take a trial."""
        may_repeat = not self._has_tried_in_vain
        while True:
            given_up = self._given_up()
            trimmed = without(body, given_up)
            try:
                return self._send(trimmed, send)
            except Refused as refusal:
                if may_repeat and not _named_fields(refusal, trimmed):
                    may_repeat = False  # the refusal may be a passing one
                    continue
                # There is one trial at a time, and the calls that waited use what it found.
                with self._trial:
                    if given_up == self._given_up():
                        completions, suspects = self._leave_out(trimmed, refusal, send)
                        return self._put_back(trimmed, suspects, send) or completions

    def _given_up(self) -> set[str]:
        return {field for field in OPTIONAL_FIELDS if self._pardons[field] < 0}

    def _send(self, body: Json, send: Send) -> list[Completion]:
        """Send `body`, and note that the server accepts its fields if it answers."""
        completions = send(body)
        self._pardons.update(dict.fromkeys(optional_fields(body), _PARDONS))
        return completions

    def _leave_out(
        self, body: Json, refusal: Refused, send: Send
    ) -> tuple[list[Completion], set[str]]:
        """Leave fields out until the server answers, and return its answer and those fields."""
        suspects = set[str]()
        while further := self._next_suspects(without(body, suspects), refusal):
            suspects.update(further)
            try:
                return self._send(without(body, suspects), send), suspects
            except Refused as again:
                refusal = again
        self._has_tried_in_vain = True
        raise refusal

    def _next_suspects(self, body: Json, refusal: Refused) -> Collection[str]:
        """Return the fields to leave out of a refused `body`, or none if all have been tried."""
        if named := _named_fields(refusal, body):
            return named
        if self._has_tried_in_vain:
            # Every row may be refused, so one call must tell. It keeps max_tokens, whose other
            # name some servers do not know.
            return set(optional_fields(body)) - {"max_tokens"}
        return optional_fields(body)[:1]

    def _put_back(self, body: Json, suspects: set[str], send: Send) -> list[Completion]:
        """Put the `suspects` back by bisection, and return the last answer, if there was any."""
        completions: list[Completion] = []
        left_out = set(suspects)
        groups = [sorted(suspects, key=OPTIONAL_FIELDS.index)]
        while groups:
            group = groups.pop()  # of two fields that exclude each other, the more missed one stays
            try:
                completions = self._send(without(body, left_out.difference(group)), send)
                left_out.difference_update(group)
            except Refused as refusal:
                if half := len(group) // 2:
                    groups += [group[:half], group[half:]]
                else:
                    self._find_guilty(group[0], refusal)
        return completions

    def _find_guilty(self, field: str, refusal: Refused) -> None:
        """Take one of the field's pardons, and tell the user what follows."""
        self._pardons[field] -= 1
        outcome = (
            "it is no longer sent" if self._pardons[field] < 0 else "a request went without it"
        )
        news = f"{self._url} refused the field {field}, so {outcome}."
        if news not in self._reported:
            self._reported.add(news)
            log.warning(f"{news}{_CONSEQUENCES.get(field, '')} It said: {refusal}")


def _named_fields(refusal: Refused, body: Json) -> list[str]:
    """Return the optional fields of `body` that a refusal names."""
    words = re.findall(r"(?<![\\\w])\w+", str(refusal))  # the "n" of an escaped newline is no word
    return [field for field in optional_fields(body) if field in words or f"top_{field}" in words]
