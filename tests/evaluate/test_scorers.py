"""Scores against the official scorers' on real predictions, and on cases small enough to count."""

import json

import pytest
from support import shared, write_lines

from gprm_jax import InputError
from gprm_jax.pipeline.evaluate import Evaluation
from gprm_jax.read.files.sources import Source
from gprm_jax.storage.files import as_path


@pytest.fixture
def score(tmp_path):
    def score(name, data, predictions, limit=None, all_steps=False, official=False):
        if isinstance(data, list):
            data = write_lines(tmp_path / "data", data)
        if isinstance(predictions, list):
            predictions = write_lines(tmp_path / "predictions", predictions)
        job = Evaluation(
            name, Source(data), limit, 0, all_steps, official, as_path(tmp_path / "out")
        )
        return job.score([("theirs", Source(predictions))])

    return score


def golden(name):
    return json.loads(shared(name).read_text())


@pytest.mark.parametrize("name", ["SYNTHETIC", "published_rprm_7b_sft"])
def test_prmbench_equals_the_official_scorer_also_through_its_own_layout(score, name):
    data, official = shared("prmbench/data"), golden(f"prmbench/goldens/{name}.json")["prmscore"]
    first = score("prmbench", data, shared(f"prmbench/predictions/{name}.jsonl"), official=True)
    assert len(official) == 13 and (first["coverage"] < 100) == (name == "SYNTHETIC")
    for result in (first, score("prmbench", data, first["official"])):
        expected = {key: 100 * value for key, value in official.items()}
        assert {key: result[key] for key in official} == pytest.approx(expected, abs=1e-6)
    assert first["is_subset"] and first["interval"][0] < first["overall"] < first["interval"][1]


def test_processbench_equals_the_official_scorer(score):
    official = golden("processbench/goldens/SYNTHETIC.json")
    result = score("processbench", shared("processbench"), shared("processbench/predictions"))
    expected = {name: each["f1"] for name, each in official["subsets"].items()}
    expected["mean_f1"] = official["mean_f1"]
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-9)


def test_agenterrorbench_counts_all_labels(score):
    result = score(
        "agenterrorbench", shared("agenterrorbench"), shared("agenterrorbench/predictions")
    )
    assert (result["step"], result["step_and_module"]) == pytest.approx((800 / 17, 700 / 17))


def solution(name, label, problem=None):
    fields = {"steps": ["a", "b", "c"], "label": label, "final_answer_correct": True}
    return {"id": name, "generator": "a model", "problem": problem or name, **fields}


def test_processbench_by_hand(score):
    labels = {"gsm8k-0": 1, "gsm8k-1": 1, "gsm8k-2": 1, "gsm8k-3": 2, "gsm8k-4": -1, "gsm8k-5": -1}
    data = [solution(*pair) for pair in (labels | {"math-0": 0, "math-1": -1}).items()]
    predictions = [
        {"id": "gsm8k-0", "step_scores": [0.5, 0.49, 0.1]},
        {"id": "gsm8k-0", "prediction": 2},
        {"id": "gsm8k-1", "prediction": 0},
        {"id": "gsm8k-2", "prediction": -1},
        {
            "id": "gsm8k-4",
            "error": None,
            "steps": [
                {"correct": True, "p_correct": 1, "analysis": "", "forced": False, "more": 1}
            ],
        },
        {"id": "gsm8k-5", "prediction": "unsure"},
        {"id": "math-0", "prediction": 1},
        {"id": "math-1", "error": "failed"},
    ]
    result = score("processbench", data, predictions)
    assert (result["gsm8k"], result["math"], result["mean_f1"]) == pytest.approx(
        (100 / 3, 0, 50 / 3)
    )
    assert (result["accuracy_with_error"], result["coverage"]) == (20, 62.5)
    assert result["first_errors"] == {"located": 25, "misplaced": 50, "missed": 25}


def item(category, number, wrong):
    texts = {f"{version}_question": "q" for version in ("original", "modified")}
    steps = {"original_process": ["a"], "modified_process": ["1.5 apples", "", "c"]}
    return {"classification": category, "idx": number, "error_steps": wrong, **texts, **steps}


def said(name, *labels, **more):
    return {"idx": name, "scores": {"step_level_validity_labels": labels, **more}}


def test_prmbench_by_hand(score):
    data = [item("redundency", 0, [2]), item("redundency", 0, [1]), item("deception", 0, [1, 4, 9])]
    data += [item("deception", 1, [1]), item("multi_solutions", 0, [])]
    predictions = [
        said("redundency_0", True, True, True, step_level_redundancy_labels=[False, True, False]),
        said("deception_0", True, True, True, False, step_level_redundancy_labels=[True] * 4),
        {"idx": "deception_1", "validity": False},
        said("multi_solutions_0", True, False),
        said("correct_0", False),
    ]
    result = score("prmbench", data, predictions, official=True)
    expected = {"redundency": 100, "deception": (80 + 200 / 3) / 2, "multi_solutions": 200 / 3}
    expected |= {"overall": (1000 / 12 + 200 / 3) / 2, "coverage": 75}
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert "soundness" not in result and '"correct_0"' in as_path(result["official"]).read_text()


def test_solutions_of_one_problem_are_resampled_together(score):
    predictions = [
        {"id": str(n), "prediction": 0 if n % 4 < 2 or n % 8 == 2 else -1} for n in range(80)
    ]
    widths = []
    for problems in (80, 8):
        data = [solution(str(n), -(n % 2), f"p{n % problems}") for n in range(80)]
        low, high = score("traces", data, predictions)["interval"]
        widths.append(high - low)
    assert widths[1] > 2 * widths[0] > 0


def test_a_sample_is_seeded_balanced_and_grows_by_adding(tmp_path):
    data = [
        solution(f"{subset}-{n}", 0 if n % 9 else -1)
        for subset in ("math", "gsm8k")
        for n in range(90)
    ]
    source = Source(write_lines(tmp_path / "data", data))
    small, large, other = (
        Evaluation("processbench", source, limit, seed, False, False, None).cases
        for limit, seed in [(8, 0), (20, 0), (20, 1)]
    )
    assert small == large[:8] and large != other
    assert sorted((c.subset, c.first_error is None) for c in large) == sorted(
        [(subset, right) for subset in ("gsm8k", "math") for right in (False, True)] * 5
    )


def test_calibration_and_the_threshold_sweep(score):
    data = [solution("a", 1), solution("b", -1)]
    scores = [
        {"id": "a", "step_scores": [0.9, 0.62, 0.1]},
        {"id": "b", "step_scores": [0.9, 0.9, 0.9]},
    ]
    result = score("traces", data, scores, all_steps=True)
    assert result["calibration"]["expected_error"] == pytest.approx((0.62 + 4 * 0.1) / 5)
    perfect = [p["threshold"] for p in result["sweep"]["points"] if p["score"] == 100]
    assert (result["f1"], perfect) == (0, [0.65, 0.7, 0.75, 0.8, 0.85, 0.9])
    assert "holds the history fixed" in as_path(result["report"]).read_text()
    scores[0]["step_scores"].pop()
    assert score("traces", data, scores, all_steps=True)["sweep"] is None


@pytest.mark.parametrize(
    ("name", "data", "predictions", "named"),
    [
        ("processbench", [solution("mine", 0)], [], "gprm eval traces"),
        ("traces", [solution("a", 0)] * 2, [], "2 times"),
        ("traces", [{"problem": "p", "steps": ["a"]}], [], "labelled"),
        ("traces", [solution("a", 0)], [{"id": "b", "prediction": 0}], "No id"),
        ("traces", [solution("a", 0)], [{"id": "a", "verdict": 0}], "line 1: not a prediction"),
        ("prmbench", [solution("a", 0)], [], "line 1: 'classification' is missing"),
        ("prmbench", [item("circular", 0, [])], [said("circular_0", 0.3)], "true or false"),
        ("agenterrorbench", [solution("a", 0)], [], "not a label"),
    ],
)
def test_files_that_do_not_belong_are_refused(score, name, data, predictions, named):
    with pytest.raises(InputError, match=named):
        score(name, data, predictions)
