"""The model card tells how to prompt the judge that it stands beside."""

import shutil

import pytest

from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.judge.saved import protocol_files
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.pipeline.model_card import model_card


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        ("stepwise", "Verdict: [CORRECT]\nVerdict: [INCORRECT]"),
        ("one-pass", "Step 1: [CORRECT]\nStep 2: [INCORRECT]\nFinal answer: [INCORRECT]"),
        ("critic", "\\boxed{1}"),
    ],
)
def test_the_card_shows_how_its_own_protocols_answers_end(tiny_folder, tmp_path, kind, ending):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    for name, content in protocol_files(Protocol().changed({"kind": kind})).items():
        (folder / name).write_bytes(content)
    card = model_card(StoredModel(folder), None)
    assert card.endswith(f"{ending}\n```\n\nThe licence of the starting model applies.\n")
