import os
from pathlib import Path

import pytest
from filelock import FileLock
from processes import short_recipe
from support import gprm


@pytest.fixture(scope="session")
def short(smoke_run):
    return short_recipe(smoke_run)


@pytest.fixture(scope="session")
def short_run(short):
    """An unbroken run of the short recipe, shared by all test processes. Never change it."""
    folder = Path(os.environ["GPRM_TEST_SCRATCH"]) / "short"
    with FileLock(f"{folder}.lock"):
        if not (folder / "report.json").exists():
            gprm("run", *short, "--out", folder)
    return folder
