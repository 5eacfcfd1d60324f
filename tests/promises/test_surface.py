"""Every name, argument, flag and recipe key that a release's docs show is still there."""

from pathlib import Path

import pytest

from promises.surface import facts

RELEASES = sorted(Path(__file__).parent.glob("surface_*.txt"))
CHANGED = {
    "gprm data grade defaults --gold-column to 'answer'",  # the reader finds that column
    # A reward uses any gold that it is given, and pays nothing without a final answer.
    "Reward defaults answer_weight to 0",
    "Reward defaults answer_column to 'answer'",
    "Reward defaults require_answer to False",
}


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_the_released_surface_holds(release):
    released = set(release.read_text().splitlines())
    assert len(released) > 600 and released - set(facts()) == CHANGED


def test_no_section_of_a_released_recipe_needs_a_new_key():
    released = set(RELEASES[-1].read_text().splitlines())
    sections = {fact.rpartition(".")[0] for fact in released if "key" in fact}
    required = {fact for fact in set(facts()) - released if fact.endswith("(required)")}
    assert not [fact for fact in required if fact.rpartition(".")[0] in sections]
