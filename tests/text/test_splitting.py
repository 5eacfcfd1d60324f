"""Splitting a text into steps: Markdown, thoughts, separators, merging, spans and labels."""

import cProfile
import json
import pickle
import pstats
import random
from dataclasses import replace

import pytest
from support import CASES

from gprm_jax import InputError, Trace
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.text import markdown
from gprm_jax.text.splitting import Splitting, split_steps
from gprm_jax.text.thoughts import without_thought
from gprm_jax.text.trace import checked_steps

DROP = Splitting(thoughts="drop")
THOUGHT = ["Six rows of seven is 48.", "Wait, it is 42.", "Take away 5 to get 37."]
ANSWER = ["**Step 1:** 6 * 7 = 42", "**Step 2:** 42 - 5 = 37"]


def case(name):
    return json.loads((CASES / f"{name}.jsonl").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        (
            "inline-first-step",
            ["Here is my work. Step 1: 6 * 7 = 42", "Step 2: 42 - 5 = 37", "Step 3: So 37."],
        ),
        ("emoji", ["### 🔢 Step 1: Count\n\n6 * 7 = 42", "### ➖ Step 2: Remove\n\n42 - 5 = 37"]),
        (
            "furniture",
            [
                "We count first.\n\n---",
                "### Pears in the crate\n\n6 * 7 = 42\n\n---",
                "### Pears left\n\n42 - 5 = 37",
            ],
        ),
        ("chinese", ["### 步骤一：求总数\n\n6 × 7 = 42", "### 步骤二：求剩余\n\n42 − 5 = 37"]),
        ("think", THOUGHT + ANSWER),
    ],
)
def test_the_cases_split_as_a_reader_would(name, steps):
    assert split_steps(case(name)["solution"]) == steps


def test_a_stray_pair_of_dollars_leaves_the_paragraphs_as_steps():
    paragraphs = ["It costs $$ a lot.", *(f"thought {n}" for n in range(49))]
    assert split_steps(case("stray-dollars")["response"]) == [*paragraphs, "thought 49\n\n$$x=1$$"]


@pytest.mark.parametrize(
    "steps",
    [
        # step headings
        ["- **Step 1:** a\n", "- **Step 2:** b"],
        ["1. **Step 1.** a\n\nb\n\n", "2. **Step 2.** c\n\nd\n\ne\n\nf\n\ng"],
        ["1️⃣ Step 1: a\n\nb\n", "✅ Step 2: c\n", "Step 3: d"],
        ["Plan:\n- Step 1: add\n- Step 2: halve\n\n## Step 1\na\n\n", "## Step 2\nb"],
        ["Step 1: a ", "Step 2: b\n", "Step 3: c"],
        ["We add first.\n", "Step 2: b\n", "Step 3: c"],
        ["Step 1: a\n\n", "## Part B\n\nStep 2: b"],
        ["## Step 1 (count)\n\na\n\nb\n\n", "## Step 2 Remove\n\nc"],
        ["[Step 1] a\n\nb\n\n", "Step #2: c\n\n", "### Step 3️⃣: d\n\n", "【步骤四】e"],
        ["第一步，甲\n\n乙\n\n", "第二步：丙"],
        [f"{n}、甲\n\n乙\n" for n in [*"一二三四五六七八九十", "十一"]],
        # headings, rules and lead-ins
        ["***\n\n# Title\n\n## Part\n\na\n\n___\n\n", "b\n\n---"],
        ["Title\n=====\n\na\n\n", "Next\n---\n\nb"],
        ["6 * 7 = 42\n---\n\n", "b"],
        ["a\n\n", "b\n", "## Next\nc\n\n## Conclusion"],
        ["a\n", "b\n", "#### 72"],
        ["a\n\n", "### Answer: yes"],
        ["**Count**\n\na\n\n", "**x = 3**\n\n", "**Case 1: x = 0**\n\nb\n\n", "**It is 4.**"],
        ["We get:\n\nx = 3\n\n", "**Then:**\n\n$$y$$\n\n", "所以：\n\n4"],
        ["Here goes:\n\na\n", "b\n", "c"],
        ["a\n\n===\n\n", "✅ **Check**\n\nb\n\n━━━━\n\n<hr>\n\n", "c"],
        ["a\n", "<answer>\n3\n</answer>"],
        ["a\n\n", "$= \\begin{pmatrix} 1 \\end{pmatrix}$"],
        ["# of pears = 6*7 = 42\n", "# of pears left = 42-5 = 37\n", "The answer is 37"],
        ["### 6 * 7 = 42\n\n", "### Find x when y = 3\n\nb"],
        ["Six sevens are 48, so we subtract:\n\n", "48-5 = 43, and so:\n\n", "The answer is 43."],
        ["Take 5 from both sides:\n\nx = 3\nNext:\n\n", "y = 4"],
        # lists, tables and code
        ["Run:\n\n```python\nx = 1\n\nprint(x)\n\n", "It gives 1.\n\n", "So 2."],
        ["a\n```py\nx\n\n", "It gives 1.\n```py\ny\n\nZ = 2\n```\n\n", "b"],
        ["- a\n\n  more\n\n  - inner\n\n", "- b\n\n", "c"],
        ["- a\n  - inner\n", "- b\n", "c"],
        ["We list:\n| a | b | c |\n|---|---|---|\n| Step 1: x | Step 2: y | z |\n", "So 3."],
        ["a\n~~~\nx\n\nStep 1: y\nStep 2: z\n~~~\n", "b"],
        ["a\n````md\n```\nx\n\ny\n```\n````\n\n", "b"],
        ["a\n\n", "b\n```python\nx\n\n# cut off\ny"],
        ["Run:\n\n    x\n\n    y\n\n", "b"],
        ["a\n\n    ", "b\n\n    ", "c"],
        ["a ```\nx\n\ny\n```\n\n", "b\n\n", "c\n```py\nz\n```"],
        # stray marks
        ["Type ``` first.\n\n", "b\n\n", "c\n```\nx\n```"],
        ["a\n```\n\n", "b"],
        ["Run `echo $$`.\n\n", "x = 1\n\n", "So $$y\n\nz$$"],
        ["a\n```sh\necho $$\n```\n\n", "x = 1\n\n", "So $$y$$"],
        ["It is rated $$\n", "Then x = 2 is what we get\n", "So\n$$\nx\n\ny\n$$\n", "b"],
        ["Pay $$\n\n", "1 + 1 = 2\n\n$$x = 2$$"],
        ["Type \\[ first.\n\n", "b\n\n", "So \\[x\\]"],
        ["Type \\[ first.\n\n", "Then the sum.\n\n", "Close it with \\] too."],
        ["Add: $$\n3, 6\n$$ Now we divide and get $$\n1, 2\n$$ as wanted.\n", "b"],
        ["a\n$$\n\\text{the total cost} = 5\n\nTotal = 3\n$$\n\n", "b"],
    ],
)
def test_markdown_and_numbering(steps):
    assert split_steps("".join(steps)) == [step.strip() for step in steps]


@pytest.mark.parametrize(
    ("text", "steps", "answer"),
    [
        ("<think>a\nb\n\nc</think>d\ne", ["a\nb", "c", "d", "e"], ["d", "e"]),
        ("<think>\n\n</think>\n\nd", ["d"], ["d"]),
        ("a\n\nb\n</think>\nd", ["a", "b", "d"], ["d"]),
        ("<think>a\n\nb", ["a", "b"], []),
        ("<think>a</think>b<think>c</think>d<think>e", list("abcde"), ["b", "d"]),
        ("<thinking>a</thinking>b</thinking>", ["a", "b"], ["b"]),
        ("<|begin_of_thought|>a\n\nb<|end_of_thought|>c", ["a", "b", "c"], ["c"]),
        (
            "<|channel|>analysis<|message|>a\n\nb<|end|>"
            "<|start|>assistant<|channel|>final<|message|>c",
            ["a", "b", "c"],
            ["c"],
        ),
        ("[THINK]a[/THINK]b", ["a", "b"], ["b"]),
        ("◁think▷a◁/think▷b", ["a", "b"], ["b"]),
        ("<seed:think>a</seed:think>b", ["a", "b"], ["b"]),
        ("<thought>a</thought>b", ["a", "b"], ["b"]),
        ('<think>Say "go"</think>"Go"', ['Say "go"', '"Go"'], None),
        ("<think>I end with </think> soon</think>b", ["I end with </think> soon", "b"], None),
        ("<think> a </think> b", ["a", "b"], ["b"]),
        ("<think>Step 1: a\nStep 2: b</think>c", ["Step 1: a\nStep 2: b", "c"], ["c"]),
        ("<think>a $$\n```</think>b\n```\nc\n```", ["a $$\n```", "b\n```\nc\n```"], None),
    ],
)
def test_a_thought_is_split_by_paragraph_or_dropped(text, steps, answer):
    answer = steps[1:] if answer is None else answer
    assert split_steps(text) == steps
    assert split_steps(text, DROP) == answer
    assert without_thought(text).split() == " ".join(answer).split()


@pytest.mark.parametrize(
    "text",
    [
        "Strip `<think>` and `</think>`.",
        "It has a <think> tag.",
        "It goes between <think> and </think> tags.",
        "'<think>' opens it",
        "Use\n```\n<think>.*</think>\n```",
    ],
)
def test_a_tag_that_is_only_mentioned_is_text(text):
    assert split_steps(text, DROP) == [text] == [without_thought(text)]


def test_thoughts_are_dropped_from_a_list_with_their_labels():
    steps = ["<think>a", "b", "c</think>", "d", "<think>e</think> f"]
    trace = Trace("p", steps, labels=[False, None, None, True, False], splitting=DROP)
    assert (trace.steps, trace.labels, trace.spans) == (("d", "f"), (True, False), None)
    assert Trace("p", steps).steps == tuple(steps)
    with pytest.raises(InputError, match="only a thought"):
        Trace("p", "<think>a", splitting=DROP)


def test_a_separator_is_literal_and_overrides_the_structure():
    assert split_steps("a\n\nb .* c: .*.* d.*", Splitting(separator=".*")) == ["a\n\nb", "c:", "d"]
    assert split_steps("# a\r\n\r\nb:\r\n\r\nc", Splitting(separator="\n\n")) == ["# a", "b:", "c"]
    assert split_steps("<think>a\n\nb</think>c;d", Splitting(separator=";")) == list("abcd")
    with pytest.raises(InputError, match="separator"):
        Splitting.parse({"separator": ""}, "")


def test_merging_is_even_and_keeps_a_thought_apart_from_the_answer():
    assert split_steps("a\nb\nc\nd\ne\nf", Splitting(max_steps=3)) == ["a\nb", "c\nd", "e\nf"]
    text = case("think")["solution"]
    assert split_steps(text, Splitting(max_steps=2)) == ["\n\n".join(THOUGHT), "\n\n".join(ANSWER)]
    assert split_steps("a<think>b</think>c", Splitting(thoughts="drop", max_steps=1)) == ["a\n\nc"]
    with pytest.raises(InputError, match="merges neighbours"):
        checked_steps(["a"] * 2001)
    assert len(checked_steps(["a"] * 2001, Splitting(max_steps=50))) == 50


@pytest.mark.parametrize("solution", ["a\n\nb\n\nc\n\nd\n\ne\n\nf", list("abcdef")])
def test_labels_are_merged_with_their_steps(solution):
    three = Splitting(max_steps=3)
    labels = [True, True, True, None, None, False]
    trace = Trace("p", solution, labels=labels, splitting=three)
    assert trace.steps == ("a\n\nb", "c\n\nd", "e\n\nf") and trace.labels == (True, None, False)
    with pytest.raises(InputError, match="each of the 6 steps"):
        Trace("p", solution, labels=[True] * 3, splitting=three)
    for single in ({"analyses": ["x"] * 6}, {"targets": [0]}):
        with pytest.raises(InputError, match="single steps"):
            Trace("p", solution, labels=labels, splitting=three, **single)


def test_the_number_of_labels_says_whether_a_lead_in_was_a_step():
    text = "We get:\n\nx = 3\n\nSo 4."
    assert Trace("p", text, labels=[True] * 2).steps == ("We get:\n\nx = 3", "So 4.")
    assert Trace("p", text, labels=[True] * 3).steps == ("We get:", "x = 3", "So 4.")
    with pytest.raises(InputError, match=r"2 steps in the text, not 4.*separator"):
        Trace("p", text, labels=[True] * 4)
    with pytest.raises(InputError, match="two readings"):
        Trace("p", f"<think>a</think>b\n\n{text}", labels=[True] * 4)


@pytest.mark.parametrize(
    "headings", [("[Step 1]", "[Step 2]"), ("第一步：", "第二步："), ("一、", "二、")]
)
def test_a_text_may_be_labelled_by_paragraph_under_unusual_headings(headings):
    paragraphs = (f"{headings[0]} a", "b", f"{headings[1]} c", "d")
    text = "\n\n".join(paragraphs)
    assert Trace("p", text, labels=[True] * 4).steps == paragraphs
    assert len(Trace("p", text, labels=[True] * 2).steps) == 2


def test_spans_are_in_the_text_as_given_and_are_not_stored():
    trace = Trace("p", " <think>é\r\nb</think>\r\n\r\n🙂 c\r\n\r\nd\r\n")
    assert trace.steps == ("é\nb", "🙂 c", "d")
    assert trace.spans == pickle.loads(pickle.dumps(trace)).spans == ((8, 12), (24, 27), (31, 32))
    assert trace == Trace.from_dict(trace.to_dict()) == replace(trace)
    assert list(trace.to_dict()) == ["id", "problem", "steps"]


def test_a_thought_in_an_analysis_is_not_trained_on():
    [analysis] = case("think-target")["analyses"]
    target = "The sum is off by one.\nVerdict: [INCORRECT]"
    for text in (analysis, analysis.removeprefix("<think>"), f"{target}\n<think>[CORRECT]"):
        assert Protocol().answer(text, False, ()) == target


@pytest.mark.parametrize(
    "unit",
    ["\\begin{{e{n}}}\n", "$$ a lot\n\n", "\\[", "<think>a</think>", "# a\n", "- - a\n", "```\n"],
)
def test_the_work_grows_in_proportion_to_the_text(unit):
    assert calls("".join(unit.format(n=n) for n in range(400))) < 5 * calls(
        "".join(unit.format(n=n) for n in range(100))
    )


def test_a_wide_table_with_short_rows_is_not_padded():
    def table(size):
        return "|a" * size + "\n" + "|-" * size + "\n" + "|b\n" * size

    assert calls(table(200)) < 5 * calls(table(50))


@pytest.mark.parametrize("line", ["a\n", "a\n\n", "- a\n", "12 pens\n", "a|b\n"])
def test_a_short_line_takes_few_calls(line):
    text = "# Title\n\n```\ncode\n```\n\nSo:\n" + line * 1000
    assert calls(text) < 25 * text.count("\n")


LINES = [
    *["", "", " ", "a", "Title", "We get:", "12 pens", "1.5 kg", "**Bold**", "# H", "---", "==="],
    *["- a", "- b:", "-", "1. a", "2) b", "- - a", "- " * 11 + "a", "  a", "    code", "\tcode"],
    *["a|b", "- a|b", "|a|b|", "|-|-|", "-|-", "```", "```py", "````", "~~~", "     ```py", "$$"],
]


def test_the_lines_that_the_parser_skips_change_nothing(monkeypatch):
    rng, texts = random.Random(0), []
    for _ in range(1500):
        lines = rng.choices(rng.sample(LINES, 8), k=10)
        texts.append("".join(f"{line}\n" * rng.choice([1, 1, 1, 6]) for line in lines))
    quick = list(map(markdown.read_lines, texts))
    monkeypatch.setattr(markdown, "_worth_parsing", lambda text: range(text.count("\n") + 1))
    assert quick == list(map(markdown.read_lines, texts))


def calls(text):
    """Return the number of function calls that splitting `text` takes."""
    with cProfile.Profile() as profile:
        split_steps(text, Splitting(max_steps=10))
    return pstats.Stats(profile).total_calls
