"""The tables of GPRM's authors, to show beside a result."""

from importlib import resources
from typing import Any

import yaml

AUTHORS_FIGURES = "The authors' figures, on the whole sets; not reproduced by this project."


def published_table(name: str) -> dict[str, Any]:
    """`columns` (key: heading), `rows` (model: values) and `note`; all empty if there is none."""
    text = (resources.files(__package__) / "published.yaml").read_text(encoding="utf-8")
    return {"columns": {}, "rows": {}, "note": ""} | yaml.safe_load(text).get(name, {})
