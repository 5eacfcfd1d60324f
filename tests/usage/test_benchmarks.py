"""Each benchmark of this package still finds the names that it imports."""

import runpy

import pytest
from support import ROOT

FOLDER = ROOT / "benchmarks"
# The other scripts run in the environments of the peers.
SCRIPTS = [file for file in sorted(FOLDER.rglob("*.py")) if "from gprm_jax" in file.read_text()]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_benchmark_can_be_imported(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    assert runpy.run_path(str(script))["__doc__"]
