"""The base of every settings class: frozen, with unknown keys as errors."""

import difflib
from typing import Any, Self

import pydantic
import yaml

from gprm_jax.errors import InputError


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                known = f"The keys are: {', '.join(cls.model_fields)}."
                hint = f"Did you mean '{close[0]}'?" if close else known
                raise ValueError(f"unknown key '{key}'. {hint}")
        return values

    @classmethod
    def parse(cls, values: Any, origin: str) -> Self:
        """Validate `values`, and on failure name `origin` and the first key at fault."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            message = first["msg"].removeprefix("Value error, ")
            raise InputError(": ".join(filter(None, [origin, key, message]))) from None


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None
