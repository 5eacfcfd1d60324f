"""Each kind of gold is compared by its own rule, and no spoiled gold passes."""

import json
import random
import re
from pathlib import Path

import pytest
from support import CASES, gprm, read_lines, shared

from gprm_jax.grade.answers import final_answer
from gprm_jax.read.files.sources import Source
from gprm_jax.read.readers import read_problems

TABLE = (Path(__file__).parent / "equalities.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize(("gold", "sign", "answers"), re.findall(r"(?m)^(.+) ([≡≢⊲]) (.+)", TABLE))
def test_the_table_of_equalities(local_grader, gold, sign, answers):
    for answer in answers.split(" ¦ "):
        assert local_grader.is_same(gold, answer) is (sign == "≡"), answer
        assert sign != "⊲" or local_grader.is_same(answer, gold), answer
        assert sign == "≢" or local_grader.keys(gold) & local_grader.keys(answer), answer


@pytest.mark.usefixtures("local_grader")
@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("order", "FFFTT"),
        ("letter-case", "FFFTT"),
        ("bases", "FFT"),
        ("colons", "FFTT"),
        ("unsolved", "FFFT"),
        ("side-by-side", "FTF"),
        ("other-unit", "FFFT"),
        ("right-refused", "TTTT"),
        ("stale-box", "FT"),
        ("wrapped-gold", "TTF"),
    ],
)
def test_grading_and_search_give_each_case_its_verdict(tmp_path, name, verdicts):
    file, expected = CASES / "grading" / f"{name}.jsonl", [each == "T" for each in verdicts]
    gprm("data", "grade", file, "--out", graded := tmp_path / "graded.jsonl")
    assert [row["final_answer_correct"] for row in read_lines(graded)] == expected
    searched = tmp_path / "searched.jsonl"
    gprm("search", "best-of-n", file, "--group-by", "id", "--out", searched)
    assert [row["solutions"][0]["correct"] for row in read_lines(searched)] == expected


def spoiled(gold, rng):
    """Yield each way of spoiling that fits `gold`, with a gold and an answer that differs."""

    def changed(pattern, change):
        if found := list(re.finditer(pattern, gold)):
            match = rng.choice(found)
            yield gold[: match.start()] + change(match) + gold[match.end() :]

    def swapped(match):
        return f"{match[2]},{match[1]}"

    ways = {
        "digit": changed(r"\d", lambda m: rng.choice("23456789".replace(m[0], ""))),
        "sign": changed(r"[-+]|^(?=[1-9])", lambda m: "+" if m[0] == "-" else "-"),
        "case": changed(r"(?<![\w\\{])[A-Za-z](?![A-Za-z])", lambda m: m[0].swapcase()),
        "order": changed(r"(?<=[(\[])([^(),]+), ?(?!\1[,)])([^(),]+)(?=[,)\]])", swapped),
    }
    yield from ((way, gold, answer) for way, answers in ways.items() for answer in answers)
    units = rng.sample(["cm", "m", "hours", "minutes", "east", "west", "cents", "kg"], 2)
    yield "unit", *(rf"{gold} \text{{ {unit}}}" for unit in units)
    yield "unit", gold, rf"{gold} \text{{ dozen}}"
    yield (
        "unsolved",
        gold,
        rng.choice(["q^2 = #", "3q + 1 = #", "# = 2q", "|q| = #"]).replace("#", gold),
    )


def made_up_golds():
    return [
        *("17", "-0.25", "4.5e33", "1,200", "131_4", "6:40", "2:3:7", r"37.5\%", "x = 8", "R - r"),
        *("(1, 2)", "[0, 5)", "2, 2, 7", r"\frac{M}{M + m}", r"1 + 2\sqrt{3}", "2x + y = 1"),
    ]


def real_golds():
    golds = [problem.gold for problem in read_problems(Source(shared("math_tests")))]
    rows = json.loads(shared("openmathinstruct2/train_1000.json").read_text())
    golds += [row["expected_answer"] for row in rows]
    # An option's letter has no case, and any words may follow it.
    return sorted({gold for gold in golds if not re.fullmatch(r"(\\text\{)?\(?[A-E]\)?\}?", gold)})


@pytest.mark.parametrize("golds", [made_up_golds, real_golds])
def test_no_spoiled_gold_passes(local_grader, golds):
    rng, passed, ways = random.Random(0), [], set()
    for whole in golds():
        gold = re.sub(r"(?<!\\)\$", "", whole).strip()
        assert local_grader.is_same(whole, final_answer(rf"So \boxed{{ {gold}\, }}")), whole
        for way, wanted, answer in spoiled(gold, rng):
            ways.add(way)
            passed += [(way, wanted, answer)] if local_grader.is_same(wanted, answer) else []
    assert passed == []
    assert len(ways) == 6


def test_no_wrongly_sorted_list_passes(local_grader):
    rng = random.Random(0)
    words = ["a", "about", "as", "cot", "date", "fig", "i", "in", "it&t", "log", "no", "o'neil"]
    words += ["or", "pi", "plum", "sin", "so", "when"]
    for _ in range(255):
        right = sorted(rng.sample(words, rng.randint(2, 12)))
        wrong, (one, other) = right[:], rng.sample(range(len(right)), 2)
        wrong[one], wrong[other] = right[other], right[one]
        answer = final_answer(f"I sorted them. The answer is {' '.join(wrong)}")
        assert not (answer and local_grader.is_same(" ".join(right), answer)), wrong
