"""What fetching models and data sets from the Hugging Face hub has in common."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import GatedRepoError

from gprm_jax.errors import InputError, Unavailable


def is_hub_id(name: str) -> bool:
    """`runs/mine` is no hub id where `runs` is a folder: it is a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not os.path.isdir(name.split("/")[0])


@contextmanager
def asking_hub(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client passes on the errors of its HTTP library
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        causes = (error, error.__cause__)
        statuses = [getattr(getattr(e, "response", None), "status_code", 0) for e in causes]
        is_passing = any(status == 429 or status >= 500 for status in statuses)
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            advice = "it is gated. Open its page, accept its terms, and set HF_TOKEN"
        elif {401, 403, 404} & set(statuses):
            advice = "it is not there either. Check the name; what is private needs HF_TOKEN"
        else:
            advice = f"{reason[:200].rstrip('.')}. Check the connection"
        raise (Unavailable if is_passing else InputError)(
            f"{name} is not on this machine, and could not be fetched from the Hugging Face hub: "
            f"{advice}."
        ) from None
