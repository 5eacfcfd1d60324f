"""Upgrading what was stored in format version 1, when it is opened."""

from collections.abc import Mapping, Sequence
from typing import Any

from gprm_jax.storage.files import Path


def upgrade_results(lines: Path, origin: Mapping[str, Any]) -> None:
    """Upgrade a locked, local results file and the metadata beside it."""


def upgrade_chunks(lines: Path, stored: Path, origin_hash: str, keys: Sequence[str]) -> None:
    """Turn the chunks that a stage saved beside `stored` into its locked, local results file."""
