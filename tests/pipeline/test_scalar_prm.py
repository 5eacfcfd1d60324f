"""Training a scalar PRM: its labels, its resuming, and its export in transformers and PEFT."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from fake_endpoint import scripted_teacher, serving
from support import TINY, error_of, gprm, read_lines, write_lines
from train.test_objectives import learner_of

from gprm_jax import InputError, Judge, Reward, Trace
from gprm_jax.data.synthetic import arithmetic
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.model.io.classifier import WithScalarHead
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.pipeline.plan import make_plan
from gprm_jax.pipeline.scalar.labels import SoftLabels
from gprm_jax.pipeline.scalar.trainee import ScalarTrainee
from gprm_jax.read.datasets import Dataset, Record
from gprm_jax.recipe import load_recipe
from gprm_jax.storage.files import as_path
from gprm_jax.train.loop import batch_records
from gprm_jax.train.planning.slices import Slice
from gprm_jax.train.scalar import ScalarSettings, ScalarSft

SMALL = [
    *("data.exclude=[]", "evaluation.others=null", "sft.batch_size=8", "sft.row_length=512"),
    *("sft.learning_rate=1e-2", "sft.warmup_steps=2", "sft.remat=false"),
]
PROBLEM, STEPS = "Add 21.", ["fine", "BAD", "fine"]


def solutions(problems):
    """Four solutions to each problem, far apart in the file. The scripted judge flags BAD."""
    for wrong in (0, 1, 2, None):
        for problem in problems:
            steps = ["BAD" if step == wrong else "fine" for step in range(3)]
            yield {"problem": f"Add {problem}.", "steps": steps}


def labelled(rows):
    return [row | {"labels": [step != "BAD" for step in row["steps"]]} for row in rows]


@pytest.fixture(scope="module")
def run(tiny_folder, tmp_path_factory):
    """A LoRA run on unlabelled solutions, whose judge failed at first."""
    folder = tmp_path_factory.mktemp("scalar")
    sets = {"train": list(solutions(range(10, 18)))}
    sets |= {"validation": labelled(solutions([18])), "test": labelled(solutions([19, 20]))}
    for name, rows in sets.items():
        write_lines(folder / f"{name}.jsonl", rows)
    keys = [*SMALL, *(f"data.{name}={folder / name}.jsonl" for name in sets)]
    keys += [f"model={tiny_folder}", "lora.rank=4", "sft.steps=24", "sft.checkpoint_every=20"]
    refused = ["Add 17."]

    def answer(body):
        is_refused = any(problem in str(body) for problem in refused)
        return (400, {"error": "Reloading"}, {}) if is_refused else scripted_teacher(body)

    with serving(answer) as server:
        keys += [f"scalar.judge={server.url}#teacher", 'protocol.separator="\\n\\n"']
        command = ["run", "scalar-prm", *keys, "--out"]
        assert "failed on 4 of 32 solutions" in error_of(*command, folder / "run", status=1)
        refused.clear()
        server.bodies.clear()
        gprm(*command, folder / "run")
    asked = {problem for problem in range(10, 21) if f"Add {problem}." in str(server.bodies)}
    assert asked == {17, 18}  # what had failed, and then the solutions to validate on
    return folder / "run", command


def scores_in(model, folder, separator):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    ids, places = words.encode(PROBLEM), []
    for step in STEPS:
        ids += words.encode(step) + words.encode(separator)
        places.append(len(ids) - 1)
    with torch.no_grad():
        return model.eval()(torch.tensor([ids])).logits[0, places].softmax(-1)[:, 1].tolist()


def test_it_learns_a_judges_labels_and_its_card_says_so(run):
    folder, _ = run
    report, card = json.loads((folder / "report.json").read_text()), folder / "hf/README.md"
    assert report["sft"]["model_labelled"] == {"solutions": 32, "steps": 96}
    f1 = report["final"]["f1"]
    assert min(f1, report["sft"]["last_step"]["validation/f1"]) >= 80
    assert report["sft"]["tokens"] < 0.9 * report["sft"]["unshared_tokens"]
    for said in (
        "model-labelled",
        "from teacher",
        "token-classification",
        r'"\n\n"',
        f"| {f1:.1f} |",
    ):
        assert said in card.read_text()
    assert "127.0.0.1" not in card.read_text() and "CausalLM" not in card.read_text()


def test_the_export_and_the_adapter_score_as_the_run_folder_does(run, tiny_folder):
    folder, _ = run
    kind = transformers.AutoModelForTokenClassification
    model, loading = kind.from_pretrained(folder / "hf", output_loading_info=True)
    assert not any(loading.values())
    expected = scores_in(model, folder / "hf", "\n\n")
    assert expected[1] < 0.5 < min(expected[0], expected[2])
    adapted = peft.PeftModel.from_pretrained(kind.from_pretrained(tiny_folder), folder / "adapter")
    assert scores_in(adapted, tiny_folder, "\n\n") == pytest.approx(expected, abs=1e-5)
    for name in (folder, folder / "hf", folder / "adapter"):
        judge = Judge.from_pretrained(name)
        scores = [step.p_correct for step in judge(PROBLEM, STEPS).steps]
        assert scores == pytest.approx(expected, abs=1e-5)
    [rewarded] = Reward(judge).details([PROBLEM], ["\n\n".join(STEPS)])
    assert [step.score for step in rewarded.steps][:2] == pytest.approx(expected[:2], abs=1e-5)
    assert Judge.from_pretrained(folder, quantize="int8")(PROBLEM, STEPS).first_error == 1


def test_it_resumes_to_the_same_weights_without_its_judge(run, tmp_path):
    folder, command = run
    copy = shutil.copytree(folder, tmp_path / "run")
    shutil.rmtree(copy / "sft/checkpoints/24")
    (copy / "sft/summary.json").unlink()
    assert "Resuming after step 20" in gprm(*command, copy).stderr
    assert StoredModel(copy).weights_fingerprint == StoredModel(folder).weights_fingerprint
    assert "scalar.every_token was False" in error_of(*command, copy, "scalar.every_token=true")


def test_labels_are_read_from_a_file_that_gprm_judge_wrote(run, tmp_path):
    folder, _ = run
    data, file = folder.parent / "train.jsonl", tmp_path / "judged.jsonl"
    gprm("judge", data, "--model", folder, "--out", file)
    records, rows = Dataset(as_path(folder / "data/sft")), read_lines(file)

    def labels_in(path):
        return SoftLabels(load_recipe("scalar-prm", {"scalar.judgments": path}), as_path(tmp_path))

    labels = labels_in(file)
    for trace in (record.trace for record in records):
        judged = rows[int(trace.id)]["steps"]
        assert list(labels(trace).values()) == [step["p_correct"] for step in judged]
    assert labels(replace(trace, steps=("another", *trace.steps[1:]))) == {}
    write_lines(file, rows[2:])
    with pytest.raises(InputError, match="no judgment of 2 of the 32 solutions"):
        labels_in(file).summary(records)
    with pytest.raises(InputError, match="is not a judgment that gprm judge wrote"):
        labels_in(data)


def test_a_model_from_scratch_learns_from_step_labels_and_can_label_for_another(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    keys = [*SMALL, "sft.steps=2", "data.arithmetic={train: 16, validation: 4, test: 4}"]
    gprm("run", "scalar-prm", *keys, "model=null", f"from_scratch={TINY}", "--out", first)
    assert "model-labelled" not in (first / "hf/README.md").read_text()
    keys += [f"model={first}", f"scalar.judge={first}", "evaluation.untrained=true"]
    gprm("run", "scalar-prm", *keys, "--out", second)
    one, other = (json.loads((each / "report.json").read_text()) for each in (first, second))
    assert other["evaluation"]["untrained"]["f1"] == one["evaluation"]["sft"]["f1"]
    traces = [record.trace for record in Dataset(as_path(second / "data/sft"))]
    assert {label for trace in traces for label in trace.labels} == {None}
    assert other["sft"]["model_labelled"]["steps"] == sum(len(trace.steps) for trace in traces)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("grpo={batch_size: 1, learning_rate: 1}", "Set grpo=null"),
        ("protocol.samples=4", "takes only separator and threshold"),
        ("scalar={judge: a, judgments: b}", "give judge or judgments"),
    ],
)
def test_a_recipe_that_does_not_suit_is_refused(tiny, key, message):
    with pytest.raises(InputError, match=message):
        ScalarTrainee(load_recipe("scalar-prm", [key]), tiny)


def test_a_key_in_the_judges_address_never_reaches_the_run_folder():
    with serving(scripted_teacher) as server, pytest.raises(InputError, match="without a user"):
        load_recipe("scalar-prm", {"scalar.judge": server.url.replace("//", "//me:key@")})


def test_unlabelled_solutions_need_a_judge(tiny, tmp_path):
    write_lines(tmp_path / "train.jsonl", solutions(range(2)))
    recipe = load_recipe("scalar-prm", [*SMALL, f"data.train={tmp_path / 'train.jsonl'}"])
    with pytest.raises(InputError, match=r"set scalar\.judge"):
        ScalarTrainee(recipe, tiny).prepare(as_path(tmp_path / "data"))


def test_a_backbones_files_are_not_expected_to_hold_the_new_head(tiny_folder):
    assert not WithScalarHead(StoredModel(tiny_folder), seed=0).is_bfloat16


def test_with_every_token_a_steps_label_covers_its_text_and_separator(tiny):
    model, words = WithScalarHead(tiny, seed=0), tiny.tokenizer
    trace = Trace(
        PROBLEM, ["one", "not labelled", "three", "four"], labels=[True, None, False, None]
    )
    learner, protocol = learner_of(model, ScalarSettings), Protocol(separator="\n")
    (forest, _), values = ScalarSft(learner, protocol, words, every_token=True).prepare(
        [Record(trace)]
    )
    is_labelled, is_right = values["is_labelled"] > 0, values["target"] > 0
    assert words.decode(forest.token[is_labelled & is_right].tolist()) == "one\n"
    assert words.decode(forest.token[is_labelled & ~is_right].tolist()) == "three\n"


def test_contrasting_solutions_share_training_problems_and_differ_in_their_labels():
    traces = list(arithmetic.contrasting(50, 0, "gprm", answers=True))
    groups = [traces[start : start + 4] for start in range(0, 200, 4)]
    assert len({trace.problem for trace in traces}) == 50 == len(traces) / 4
    assert all({arithmetic.split_of(t.problem) for t in group} == {"train"} for group in groups)
    assert sum(len({t.labels[0] for t in group}) == 2 for group in groups) > 40


def test_an_epoch_takes_every_solution_once_and_neighbours_together():
    taken = [n for step in range(1, 5) for n in batch_records(range(24), 0, 6, step, together=4)]
    assert sorted(taken) == list(range(24)) != taken
    assert all(taken[n] == taken[n - 1] + 1 for n in range(24) if n % 4)


@pytest.mark.parametrize("is_served", [False, True])
def test_a_plan_prices_the_labels_and_no_decoding(tiny, is_served):
    keys = [*SMALL, f"model={tiny.name}", "data.arithmetic={train: 16, validation: 4, test: 4}"]
    with serving(scripted_teacher) as server:
        keys += [f"scalar.judge={server.url if is_served else tiny.name}", "lora.rank=4"]
        plan = make_plan(load_recipe("scalar-prm", keys), Slice.named("v5e-4"))
    assert not server.bodies
    costs, traces = plan["costs"], list(arithmetic.generate("train", 16, 0))
    texts = (text for t in traces for text in (t.problem, *t.steps, *"\n" * len(t.steps)))
    assert costs["sft"]["trained_tokens"] == sum(len(tiny.tokenizer.encode(t)) for t in texts)
    assert costs["labels"]["teacher_new_tokens" if is_served else "new_tokens"] > 0
    assert costs["evaluation"]["prompt_tokens"] > 0 == costs["evaluation"]["new_tokens"]
    assert list(plan["stages"]) == ["sft"]
