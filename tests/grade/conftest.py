import pytest

from gprm_jax.grade.algebra import reply
from gprm_jax.grade.grader import Grader


@pytest.fixture
def local_grader(monkeypatch):
    """A grader that does its worker's job in this process."""
    monkeypatch.setattr(Grader, "_ask", lambda _, *texts: reply(*texts))
    return Grader()
