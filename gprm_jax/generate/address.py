"""Where an OpenAI-compatible server is, which of its models to ask, and how patiently."""

import os
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from gprm_jax.errors import GprmError, InputError
from gprm_jax.settings import Settings

_PREFIX = "GPRM_ENDPOINT_"
_KEY_VARIABLES = ("GPRM_API_KEY", "OPENAI_API_KEY")


class Patience(Settings):
    """Each is read from the environment, as in GPRM_ENDPOINT_TIMEOUT."""

    concurrency: PositiveInt = 16
    timeout: PositiveFloat = 600  # seconds without a byte
    retries: NonNegativeInt = 5
    backoff: NonNegativeFloat = 1  # seconds before the first retry; each later one waits double


class Address:
    """`https://host/v1#model`. The model may be left out if the server has only one."""

    def __init__(self, name: str) -> None:
        self.url, _, self._named_model = name.partition("#")
        try:
            parts = urlsplit(self.url)
            is_plain = parts.hostname and parts.port != 0 and not (parts.username or parts.query)
        except ValueError:
            is_plain = False
        if not is_plain:  # not echoed: it may hold a key
            raise InputError(
                "An endpoint looks like https://host/v1#model, without a user name or a query. "
                f"Put its key in {_KEY_VARIABLES[0]}."
            )
        self.url = self.url.rstrip("/").removesuffix("/chat/completions")
        self.url += "" if parts.path.strip("/") else "/v1"
        self._key = next(filter(None, map(os.environ.get, _KEY_VARIABLES)), "").strip()
        self.patience = Patience.from_environment(_PREFIX)

    @cached_property
    def client(self) -> Any:
        import openai  # slow to import, and local models have no use for it

        return openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            timeout=self.patience.timeout,
            max_retries=0,
        )

    @cached_property
    def short_name(self) -> str:
        """The model's name on the server."""
        if self._named_model:
            return self._named_model
        try:
            listed = self.client.with_options(max_retries=2).get("/models", cast_to=object)
            names = [str(model["id"]) for model in listed["data"]]
        except Exception as error:  # the server may answer anything
            raise GprmError(
                f"{self.url} did not list its models ({self.quote(error)}). Check the address "
                f"and {_KEY_VARIABLES[0]}, or name the model: {self.url}#MODEL."
            ) from None
        if len(names) != 1:
            some = ", ".join(names[:8])
            raise InputError(f"Name one of the server's models, as in {self.url}#MODEL: {some}")
        return names[0]

    def fingerprint(self) -> str:
        """The model alone, since a restarted server often has another address."""
        return f"endpoint {self.short_name}"

    def quote(self, said: object) -> str:
        """What a server said, on one short line and without the key, which some servers echo."""
        text = str(said).replace(self._key, "[key]") if self._key else str(said)
        return " ".join(text.split())[:300]
