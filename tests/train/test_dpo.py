"""DPO against TRL, and R-PRM's stages from end to end."""

import json

import numpy as np
import pytest
from support import SHORT_TEMPLATE, gprm, load_in_transformers, read_lines

from gprm_jax import Trace
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.read.datasets import Record
from gprm_jax.train.dpo import Dpo, DpoSettings
from train.test_objectives import as_torch, assert_same, gradients_of, learner_of

PROTOCOL = Protocol(template=SHORT_TEMPLATE)
TRACE = Trace("question", ["a", "b"], labels=[True, False])
RECORDS = [
    Record(TRACE, 0, (5, 6, 7, 2), (5, 6, 9, 9, 2)),
    Record(TRACE, 1, (2,), (8, 2)),
    Record(TRACE, 1, tuple(range(100, 170)), tuple(range(200, 260))),  # spans two rows
    Record(TRACE, 0, tuple(range(30, 100)), tuple(range(170, 240))),
]


def trl_loss(policy, folder, tokenizer, out):
    import datasets
    import trl

    rows = [
        {
            "prompt_ids": list(
                tokenizer.prompt_ids(PROTOCOL.messages(t, step, t.labels, ()), False)
            ),
            "chosen_ids": list(chosen),
            "rejected_ids": list(rejected),
        }
        for t, step, chosen, rejected in RECORDS
    ]
    trainer = trl.DPOTrainer(
        policy,
        load_in_transformers(folder),
        trl.DPOConfig(out, beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False),
        train_dataset=datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
        processing_class=tokenizer._hf,
    )
    return trainer.compute_loss(policy, trainer.data_collator(rows))


def test_loss_and_gradient_equal_trls_on_the_same_batch(tiny, tiny_folder, tmp_path):
    learner = learner_of(tiny, DpoSettings, {"fsdp": 2, "tensor": 2})
    dpo = Dpo(learner, PROTOCOL, tiny.tokenizer, 0.3)
    prepared = dpo.prepare([*RECORDS, Record(TRACE, 0, (2,), (3,) * 128)])
    counts = prepared.counts
    assert (counts["examples"], counts["too_long"]) == (8, 1)
    assert counts["tokens"] < counts["unshared_tokens"]
    assert dpo.step(prepared, 1, 2e-4)["loss"] == pytest.approx(np.log(2))
    batches, metrics = dpo.micro_batches(prepared.forest)
    assert len(batches) > 1
    policy = as_torch(learner, tiny_folder)
    loss = trl_loss(policy, tiny_folder, tiny.tokenizer, str(tmp_path))
    loss.backward()
    assert 0.1 < metrics["loss"] < 0.65 and metrics["loss"] == pytest.approx(loss.item(), abs=2e-5)
    assert_same(learner.gradient(batches, 4)[0], gradients_of(policy), tiny.config, atol=2e-5)


def test_r_prm_goes_from_sft_through_dpo_to_judging_by_several_samples(tmp_path):
    options = ["protocol={extends: r-prm, max_new_tokens: 48}", "data.arithmetic.analyses=r-prm"]
    options += ["grpo=null", "pairs={candidates: 48, validation: 16}", "evaluation.untrained=false"]
    options += ["dpo={steps: 4, batch_size: 3, learning_rate: 1.0e-3, row_length: 512}"]
    options += ["validation.solutions=0", "evaluation.limit=2", "threshold_fit=null"]
    gprm("sft", "smoke", *options, "--out", tmp_path)
    gprm("dpo", "smoke", *options, "--out", tmp_path)
    report = json.loads(gprm("run", "smoke", *options, "--json", "--out", tmp_path).stdout)
    sides = report["pairs"]["funnels"][0]["labels"]
    assert sides["right"] == sides["wrong"] > 0 and report["dpo_gain"]["over"] == "sft"
    first, *_, last = read_lines(tmp_path / "dpo/metrics.jsonl")
    assert first["loss"] == pytest.approx(np.log(2)) and first["grad_norm"] > 0
    assert "validation/preference_accuracy" in last
    assert "SFT and then DPO" in (tmp_path / "hf/README.md").read_text()
    protocol = json.loads((tmp_path / "hf/gprm_protocol.json").read_text())
    assert (protocol["samples"], protocol["correct"], protocol["future"]) == (4, "Yes", False)
    assert "Correct: " in report["example"]["judgment"]["steps"][0]["analysis"]
