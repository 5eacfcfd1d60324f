"""Only an answer that a solution gives, means and stands by is paid."""

import pytest

from gprm_jax.grade.answers import final_answer, reference_answer
from gprm_jax.read.gold import gold_text


@pytest.mark.parametrize(
    "text",
    [
        "<answer>I give up</answer>",
        "<answer>I can't solve this in 3 steps.</answer>",
        "<answer>your answer here</answer>",
        "The answer is unknown.",
        "Answer: It cannot be determined.",
        "Final answer: N/A",
        "I don't know what the answer is, sorry.",
        "Monday: 9 + 4 = 13\n#### Tuesday",
        "Monday: 9 + 4 = 13\n#### 2. Tuesday",
        "Monday: 9 + 4 = 13\n#### Day 2",
        r"\boxed{?}",
        r"\boxed{\ldots}",
        r"\boxed{\text{I give up}}",
        r"\boxed{12} <answer>Sorry!</answer>",
        "<answer>11",
        "Answer: 11, maybe 12",
        "The answer is 12. Or maybe 13.",
        r"\boxed{12}. Wait, that is wrong.",
        r"\boxed{12}. The answer is not 12.",
        "The answer is 12. No wait, it's 13.",
    ],
)
def test_giving_up_or_taking_back_is_no_answer(text):
    assert final_answer(text) is None


@pytest.mark.parametrize(
    "answer",
    ["yes", "Evelyn", "no solution", "possible", "sorry unknown zoo", "I and II", "Na", "] ) >"],
)
@pytest.mark.parametrize("form", ["Answer: @", "<answer>@</answer>", r"\boxed{@}"])
def test_words_are_answers(form, answer):
    assert final_answer(form.replace("@", answer)) == answer


@pytest.mark.parametrize(
    "remark",
    [
        "Check: the answer is divisible by 3.",
        "The answer is an integer between 0 and 999, as required.",
        "Note that the answer is less than 20",
        "This answer is valid for all n > 0.",
        "**Answer:** Ada has 12 pens after 3 days.",
        "So the answer is (C).",
        "The answer is not 120.",
        "Some would say 13, but that is wrong.",
        "Alternatively, 3 * 4 = 12.",
    ],
)
def test_a_remark_leaves_the_box_standing(remark):
    assert final_answer(f"\\boxed{{12}}\n\n{remark}") == "12"


@pytest.mark.parametrize(
    ("gold", "text", "is_right"),
    [
        ("3 east", "3 blocks west", False),
        ("3 hours", "3 whole minutes", False),
        ("3 hours", r"$\boxed{3}$ minutes", False),
        ("5 March", "the 5th of April", False),
        ("6:40 PM", "6:40 in the morning", False),
        ("2", "2 to the power of ten", False),
        ("2", "2 out of three", False),
        ("3", "shown in step 3 above", False),
        ("12", "the square of 12", False),
        ("12", "the reciprocal of **12**", False),
        ("12", "a multiple of 12", False),
        ("12", "up to 12", False),
        ("12", r"\boxed{12} million", False),
        ("12", r"$\boxed{12}\pi$", False),
        ("12", r"$-\boxed{12}$", False),
        ("12", r"\boxed{12} or 13", False),
        ("12", r"\boxed{11} \boxed{13} \boxed{12}", False),
        ("12", r"\boxed{11}, or maybe \boxed{12}", False),
        ("B", "B, maybe C", False),
        ("-12", r"$-\boxed{12}$", True),
        ("0.5", r"$\boxed{0.5}$ or $\frac{1}{2}$", True),
        ("3 minutes", r"$\boxed{3}$ minutes", True),
        ("5 April", "the 5th of April", True),
        ("6:40 AM", "6:40 in the morning", True),
        ("12", "12 apples", True),
        ("12", "that Ada has 12 pens left in her bag", True),
        ("12", "a total of 12 pens", True),
        ("12", "12. Check: the answer is divisible by 3", True),
        ("12", ":\n- \\boxed{12}", True),
        ("25", r"$\boxed{25}\%$", True),
    ],
)
def test_the_words_around_a_value_keep_their_meaning(local_grader, gold, text, is_right):
    assert local_grader.is_same(gold, final_answer(f"The answer is {text}.")) is is_right


def test_a_reference_solution_is_taken_at_its_word():
    assert reference_answer(r"That makes $\boxed{12}$ million.") == "12"
    assert gold_text("It is the capital.\n#### Paris") == "Paris"
    assert gold_text(r"\boxed{unknown}") == "unknown"
