import time

import pytest
from support import shared

from gprm_jax.grade.algebra import reply
from gprm_jax.grade.answers import ends_inside_answer, final_answer
from gprm_jax.grade.grader import Grader
from gprm_jax.read.files.sources import Source
from gprm_jax.read.readers import read_problems, with_gold
from gprm_jax.search.accuracy import answer_groups

is_same = reply


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{1} no, $\boxed{\frac{1}{\{2\}}}$.", r"\frac{1}{\{2\}}"),
        ("So 3 + 4 = 7\nA: 1,200", "1,200"),
        ("The answer is **3.5**.", "3.5"),
        ("I get 7, or perhaps 8", None),
        (r"\boxed{3", None),
        ("Thus, the final answer is:", None),
        ("#### Case 1\nWe get 7", None),
        ("3 + 4\n#### 7\n", "7"),
        (r"The roots are $\boxed{-4}$ and $\boxed{6}$.", "-4, 6"),
        (r"\(x = \boxed{1}\), \(x = \boxed{2}\), or \(x_3 = \boxed{3}\)", "1, 2, 3"),
        (r"\[ \boxed{1} \quad \text{and} \quad \boxed{2} \]", "1, 2"),
        (r"The side is \boxed{2}, and so the area is \boxed{4}.", "4"),
        ("\\boxed{2}\n\n\\boxed{4}", "4"),
        (r"So $\boxed 5$, which goes in \boxed{}.", "5"),
        ("42 - 5 = 37. The answer is 37 pears.", "37 pears"),
        ("The answer is 37 ripe pears. That took 2 steps.", "37 ripe pears"),
        ("The answer is **37**, as shown.", "37"),
        ("The answer is **37** pears in 6 rows.", "37 pears"),
        ("The answer is 37, because 42 - 5 = 37.", "37"),
        ("The answer is 37 (that is, 42 - 5).", "37"),
        ("The answer is 37.\n\nLet me check the answer: 42. The answer is correct.", "37"),
        ("Final Answer: The final answer is $x^2$. I hope it is correct.", "x^2"),
        ("**Final Answer:**\n\n37", "37"),
        ("**Final Answer: 37**", "37"),
        ("**Answer**: There are 37 pears left.", "37 pears"),
        ("So 37 are left.\n\n# Answer\n\n37", "37"),
        ("### Final Answer\n\\[\n\\frac{1}{2}\n\\]", r"\frac{1}{2}"),
        ("Final answer: 37", "37"),
        ("ANSWER: B", "B"),
        ("<answer> 37 </answer>", "37"),
        ("所以答案是 37。", "37"),
        ("The answer to the question is, therefore, about 37.", "37"),
        ("Final answer — 37", "37"),
        ("So the answer: `37`", "37"),
        ("The answer is 37; there are no others.", "37"),
        ("The answer is 37 pears, not 43.", "37 pears"),
        ("The answer is 37<|im_end|>", "37"),
        ("The answer is 5!", "5!"),
        ('{"final_answer": 37}', "37"),
        ('{"answer": "x + 1", "steps": 2}', "x + 1"),
        (r"\textbf{Answer:} 37", "37"),
        ("**Final Answer**\n\n- 37", "37"),
        ("Final Answer:\n```\n37\n```", "37"),
        ("Final Answer: - 37", "- 37"),
        ("#### 37\n\nI hope this helps!", "37"),
        ("#### Case 2 is impossible", None),
        ("If the answer is 5, we get a contradiction.", None),
        ("Roots:\n- $\\boxed{-4}$\n- $\\boxed{6}$", "-4, 6"),
        ("\\[\n\\boxed{1}\n\\]\nand\n\\[\n\\boxed{2}\n\\]", "1, 2"),
        (r"\boxed{3} cm and \boxed{4} cm", "3, 4"),
        (r"\boxed{3} - \boxed{4}", "4"),
        ("The answer is $18.", "$18"),
        ("The answer is $1$ and $2$.", "$1$ and $2$"),
        ("The answer is 3 or 4.", "3 or 4"),
        ("The answer is at least 5.", "at least 5"),
        ("The answer is 2 sqrt pi.", "2 sqrt pi"),
        ("Answer: The area is 2π square units", "2π"),
        ("Answer: The side is √3 units long", "√3 units"),
        ("Answer: the temperature is −3 degrees", "−3 degrees"),
        ("Answer: The perimeter is 5x units", "5x"),
        ("Answer: There are 5! ways", "5!"),
        ("Answer: It takes 2½ hours", "2½ hours"),
        ("Answer: It is the 5th term", "5 term"),
        ("Answer: It is a 5-sided polygon", "5 polygon"),
        ("The answer is 37.\n\nNote: other answers are possible.", "37"),
        ("Final Answer: 37\n\nThis answer is an integer, as required.", "37"),
        ("Answer: 37\n\n#### Verification", "37"),
        ("The answer is 37? Hardly. The answer is no solution.", "no solution"),
        ("The answer is 2. So the final answer is Bob.", "Bob"),
        ("The answer is Ann. No, the answer is Bob.", "Bob"),
        ("If the final answer is 5, we get a contradiction.", None),
        ("1. \\boxed{42}\n2. \\boxed{37}", "37"),
        ("The answer is not 37.", None),
        ("The answer isn't 37.", None),
        ("<think>Perhaps \\boxed{43}? No.</think>\nThe answer is 37.", "37"),
        ("Perhaps \\boxed{43}? No.</think>\nI give up.", None),
        ("<think>The answer is \\boxed{43}, or", None),
        ("A try gives \\boxed{14}. No, the answer is actually 15.", "15"),
        ("\\boxed{14}\n#### 15", "15"),
        ("\\boxed{14}. No, the answer is fifteen.", "fifteen"),
        ("<answer>14</answer> No: \\boxed{15}", "15"),
        ("\\boxed{14}\n<answer>Bob</answer>", "Bob"),
        ("\\boxed{\\text{Ann}}. No, the answer is Bob.", "Bob"),
        ("\\boxed{\\text{Ann}}. This answer is based on the table.", "\\text{Ann}"),
        ("\\boxed{14}. This answer is an integer.", "14"),
        ("\\boxed{1.25}. The answer is rounded to 2 places.", "1.25"),
        ("The answer is 14. No: \\boxed{15", None),
        ("\\boxed{14}. No: \\boxed{15", None),
        ("<answer>14\n15</answer>", "14 15"),
        ("\\boxed{2}, \\boxed{2}, \\boxed{7}", "2, 2, 7"),
        ("The answer is about after as so when", "about after as so when"),
        ("Answer: The trip takes 3 minutes in all.", "3 minutes"),
        ("The answer is **3** km east of here.", "3 km east"),
        ("Tuesday: 13 - 2 = 11 pens. Answer: 11\nThat is all.", "11"),
        ("[THINK]\\boxed{43}[/THINK]Answer: 37", "37"),
    ],
)
def test_only_a_stated_answer_counts(text, answer):
    assert final_answer(text) == answer


@pytest.mark.parametrize(
    ("gold", "answer", "same"),
    [
        (r"2\sqrt{3}", "2", False),
        (r"2\sqrt{3}", r"\sqrt{12}", True),
        ("4.5e33", r"4.5 \times 10^{33}", True),
        ("4.5e33", r"4.6 \times 10^{33}", False),
        ("0.0000001", "0.0000003", False),
        ("0.0000001", "x = 0.0000003", False),
        ("1e-8", "0.00000001", True),
        ("7.4e-12", r"3.1 \times 10^{-12}", False),
        ("025", "25", True),
        ("1000001", "1000002", False),
        (r"\frac13", "0.333333", True),
        ("$1$,$2$", "2, 1", True),
        ("(1,2)", "(2,1)", False),
        ("E_{a},E_{b}", "E_{a}, E_{b}", True),
        ("E_{a},E_{b}", "E_b, E_a", True),
        ("E_{a}", "E_{b}", False),
        (r"\oplus \dfrac{a}{?}", r"$\oplus\frac{a}{?}$", True),
        (r"\text{No solution}", "no solution", True),
        (r"6\pi", "6pi", True),
        (r"6\pi", "6", False),
        (r"2\sqrt{3}", "2*sqrt(3)", True),
        (r"2\sqrt{3}", "2√3", True),
        ("x^2", "x**2", True),
        ("90", "90°", True),
        ("1200", r"1\,200", True),
        ("1.5", "1 1/2", True),
        ("0.5", r"\frac12, 0.5", True),
        ("6", "-4, 6", False),
        (r"\frac{5}{2}m", r"\frac{5m}{2}", True),
        (r"\frac{5}{2}m", r"\frac{5}{2}", False),
        (r"\frac{1}{2}mg", r"\frac{mg}{2}", True),
        (r"\frac{1}{2}mg", r"\frac12", False),
        (r"\frac{1}{2}km", r"\frac{km}{2}", True),
        (r"2\theta", "2theta", True),
        ("2", "2 theta", False),
        ("3", "3 more than x", False),
        ("5 m", "5 metres", True),
        (r"5\text{ cm}", r"5\text{ m}", False),
        (r"3\text{ p.m.}", "3 a.m.", False),
        ("5", r"5\,\mu\text{m}", True),
        ("37", r"\text{37 pears}", True),
        ("1.5", "1½", True),
        ("B", r"\textbf{(B) } 37", True),
        ("A", "(A) or (B)", False),
        ("x > 3", r"(3, \infty)", True),
        ("1", "(1, 1)", False),
        ("x + 2t", "x + 2", False),
        ("2 a b", "2", False),
        ("4h", "4", False),
        *[(f"4 {symbol}", "4", True) for symbol in ("m", "g", "s", "h", "N", "m^2", "Hz")],
        ("4 s", "4 h", False),
        ("4 m^2", "4 m", False),
        ("4 m^2", "4.0 m^{2}", True),
        *[(f"2 {product}", "2", False) for product in ("abx", "amn", "abxy")],
        ("1", "1 day", True),
        ("3", "3 red apples", True),
        ("5", r"5 \text{ percent}", True),
        ("12.5", "12.5 percent", True),
        ("0.05", "5 percent", True),
        ("0.5", "1/2, or 0.5", True),
        ("0.5", r"\frac12 \text{ or } 0.5", True),
        ("3", "3 or 4", False),
        ("5", "5! ways", False),
        ("4", "4h", False),
        ("3", r"3\mathrm{e}", False),
        ("5", "5 squared", False),
        ("2", r"2\text{ cm} + 3\text{ cm}", False),
        ("37", "37 pears", True),
        ("37", "37 m", True),
        ("5", "5cm^2", True),
        ("18", r"\$18 per day", True),
        (r"9.8 \mathrm{~m} / \mathrm{s}^{2}", r"9.80\,\text{m/s}^2", True),
        (r"\frac12 \text{ square units}", "0.5", True),
        (r"x = \text{red}", r"x = \text{blue}", False),
    ],
)
def test_equivalence(gold, answer, same):
    assert is_same(gold, answer) is same


@pytest.mark.parametrize("bold", ["5", "**5**"])
@pytest.mark.parametrize(
    "form", ["x ≥ #", "x < #", "#π", "# π", "√#", "√ #", "−#", "-#", "#x", "#²", "twice #"]
)
def test_a_value_in_prose_is_not_cut_down_to_its_number(form, bold):
    for ending in ("", " units long"):
        answer = final_answer(f"Answer: The side is {form.replace('#', bold)}{ending}.")
        assert not is_same("5", answer)


def test_a_text_that_ends_inside_an_answer_is_known():
    assert all(map(ends_inside_answer, ["<answer>11", r"\boxed{1} or \boxed{\frac{1}{2}"]))
    assert not any(
        map(ends_inside_answer, ["", "<answer>11</answer>", r"\boxed{1} {", r"\boxed{}"])
    )


def test_a_solution_that_repeats_itself_is_read_a_bounded_number_of_times(monkeypatch):
    clauses = []
    monkeypatch.setattr("gprm_jax.grade.answers._without_prose", clauses.append)
    assert final_answer("Answer:\n" * 1000) is None
    assert len(clauses) == 10


@pytest.mark.parametrize(
    "piece", ["\\boxed{", "\\boxed{1}, ", "answer is \\(:\n", "#### ", "* ", "\n", "<answer>", "$"]
)
def test_finding_an_answer_takes_time_in_proportion_to_the_text(piece):
    start = time.process_time()
    final_answer(piece * (200_000 // len(piece)))
    assert time.process_time() - start < 2  # a square law would take minutes


@pytest.mark.parametrize(
    "gold",
    [
        "<answer>17</answer>",
        "8 + 9.\nFinal answer: 17 pens",
        "<think>18?</think> 17",
        "\\boxed{17}",
    ],
)
def test_a_gold_is_read_as_a_solution_would_be(local_grader, gold):
    assert local_grader.is_same(gold, "17") and not local_grader.is_same(gold, "18")


def test_a_pattern_looks_outside_the_thought_unless_it_names_the_tags():
    text = "<think>=> 43</think> so 37"
    assert final_answer(text, r"=> (\d+)") is None
    assert final_answer(text, r"</think> so (\d+)") == "37"


def test_grouping_finds_equivalent_answers(local_grader):
    groups = [
        [r"\frac13", "0.333333", "x = 1/3", r"\frac{2}{6} \text{ cm}"],
        ["4.5e33", r"45 \times 10^{32}"],
        ["0.0000001", "1e-7"],
        ["0.0000003"],
        ["0", "0.0"],
        ["25", r"25\%", "25 percent"],
        ["25 m"],
        ["CADB", "C, A, D, B"],
        ["ABCD"],
        ["R - r"],
        ["r - R"],
        ["6:40"],
        ["3:20"],
        ["x^2 = 25"],
        ["(x+1)^2", "x^2+2x+1"],
        ["y = 1 - 2x", "2x + y = 1"],  # the first must be an answer wherever the others are
        ["x > 3", "3 < x", r"(3, \infty)"],
        ["1, 7", r"\{7, 1\}"],
        ["(2, 5)", "(2.0, 5)"],
        ["(5, 2)"],
        ["1 + i", "i + 1"],
        [r"\text{(A)}", "A"],
    ]
    answers = [answer for group in groups for answer in group]
    expected = [answers.index(group[0]) for group in groups for _ in group]
    assert answer_groups(local_grader, [*answers, None, ""]) == [*expected, None, None]


@pytest.mark.parametrize("form", ["1000000#", "#e-12", "x + #", "x + #y = 0", "(1, #)"])
def test_different_answers_are_grouped_without_comparing_them(local_grader, form):
    answers = [form.replace("#", str(number)) for number in range(2, 10)]
    assert answer_groups(local_grader, answers * 2) == [*range(8)] * 2
    assert local_grader._decided.cache_info().misses == 8  # one for the keys of each


def test_an_answer_never_votes_for_a_calculation_that_would_be_graded_wrong(local_grader):
    assert answer_groups(local_grader, ["9+2", "11", "11.0"]) == [0, 1, 1]


def test_80_answers_take_one_comparison_for_each_that_joins_a_group(local_grader):
    answers = [form for n in range(40) for form in (rf"\frac{{{2 * n + 1}}}{{2}}", f"{n}.5")]
    assert answer_groups(local_grader, answers) == [place - place % 2 for place in range(80)]
    assert local_grader._decided.cache_info().misses == 80 + 40  # keys, and comparisons


def test_the_six_sets_have_the_right_gold_answers_and_each_equals_itself():
    problems = list(read_problems(Source(shared("math_tests"))))
    golds = {(problem.set, problem.id): problem.gold for problem in problems}
    assert len({problem.set for problem in problems}) == 6 and all(golds.values())
    firsts = [
        ("aime24", "61"),
        ("amc23", "2"),
        ("olympiadbench_200", "3021"),
        ("college_math_200", "1"),
    ]
    assert [golds[key] for key in firsts] == ["113", "45", "6", r"$\frac{2}{r+s}$"]
    assert [gold for gold in set(golds.values()) if not is_same(gold, gold)] == []
    minerva = [p.gold.partition("e") for p in problems if p.set == "minerva_math"]
    scientific = [
        (a, b) for a, e, b in minerva if e and a[:1].isdigit() and b.lstrip("+-").isdigit()
    ]
    assert len(scientific) >= 28
    for a, b in scientific:
        assert is_same(f"{a}e{b}", rf"{a} \times 10^{{{int(b)}}}")
        assert not is_same(f"{a}e{b}", rf"{a} \times 10^{{{int(b) - 1}}}")


@pytest.mark.parametrize(
    ("name", "agreeing"), [("gsm8k*", 2632), ("math*", 392), ("olympiadbench*", 827)]
)
def test_the_grader_agrees_with_the_stored_flags(name, agreeing):
    problems = list(read_problems(Source(f"{shared('best_of_n')}:{name}")))
    if problems[0].gold is None:
        problems = with_gold(problems, Source(shared("math_tests")))
    with Grader(seconds=60) as grader:
        agreements = [
            bool(answer and grader.is_same(problem.gold, answer)) == solution.is_right
            for problem in problems
            for solution in problem.sampled
            for answer in [final_answer("\n\n".join(solution.steps))]
        ]
    assert sum(agreements) >= max(agreeing, 0.98 * len(agreements))
