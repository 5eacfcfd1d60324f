"""Seeded properties of the step splitter and the verdict parser."""

import random
import re

import pytest

from gprm_jax.judge.protocol.markers import find_verdict, make_inert
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.judge.protocol.templates import PRESETS
from gprm_jax.text.splitting import Splitting, split_steps
from gprm_jax.text.thoughts import without_thought
from gprm_jax.text.trace import Trace

SENTENCES = [
    "It is 1.5 m.",
    "See step 2, then go on.",
    "得 3。",
    "So 2. 5 is left.",
    "It costs $4.",
]
BLOCKS = ["$$\na\n\n2. b\n$$", "```\nx\n\nStep 2: y\n```", "\\[\n1\n\n\\]"]
STYLES = ["{text}", "Step {n}: {text}", "**Step {n}.** {text}", "### Step {n}\n\n{text}"]
STYLES += ["{n}. {text}", "{n}) {text}", "({n}) {text}", "步骤{n}：{text}"]


def test_steps_in_any_style_are_found_again():
    for seed in range(1000):
        rng = random.Random(seed)
        style, between = rng.choice(STYLES), rng.choice(["\n", "\n\n", "\r\n\r\n"])
        texts = [
            rng.choice(SENTENCES) + f"\n{rng.choice(BLOCKS)}" * (rng.random() < 0.3)
            for _ in range(rng.randint(2, 12))
        ]
        steps = [style.format(n=n, text=text) for n, text in enumerate(texts, start=1)]
        assert split_steps(between.join(steps)) == steps, seed


@pytest.mark.parametrize(
    "steps",
    [
        ["Solution: Step 1: add. ", "Step 2: halve."],
        ["Step 0: a\n", "Step 1: b\n", "Step 4: c\n", "Step 1: d"],
        ["Here goes.\n\n1. a\n", "2. b\n", "3. c"],
        ["1. Given a\n2. Given b\n\n", "Then c.\n\n", "So d."],
        ["1. a\n\n", "2. b\n\n", "4. c"],
        ["Here goes.\n\nStep 1: add.\n\nThat is 4.\n\n", "Step 2: halve.\n\nDone."],
        ["There are two cases:\n1. odd\n2. even\n\n", "Both work."],
    ],
)
def test_openings_inner_lists_and_gaps_in_the_numbers(steps):
    assert split_steps("".join(steps)) == [step.strip() for step in steps]


def test_splitting_loses_and_adds_nothing():
    parts = [
        *SENTENCES,
        "\n",
        "\n\n",
        " ",
        "$$",
        "```",
        "\\[",
        "\\]",
        "1. ",
        "2. ",
        "Step 1:",
        "\0",
    ]
    for seed in range(2000):
        text = "".join(random.Random(seed).choices([*parts, "Step 2:"], k=14))
        steps = split_steps(text)
        assert all(step and step == step.strip() for step in steps), seed
        assert "".join("".join(steps).split()) == "".join(text.split()), seed


MARKDOWN = [
    "\n",
    "\n\n",
    "\r\n",
    "\r\n\r\n",
    "\r",
    " ",
    "    ",
    "\u2028",
    "### ",
    "---",
    "- ",
    "**",
]
MARKDOWN += ["1. ", "2. ", "Step 1:", "Step 2:", ":", "$$", "\\[", "\\]", "```", "~~~", "🙂", "\0"]
MARKDOWN += ["\n|a|b|\n|-|-|\n", "<think>", "</think>", ";", *SENTENCES]


def test_spans_are_in_order_and_only_tags_and_separators_lie_between_them():
    for seed in range(1500):
        rng = random.Random(seed)
        text = "".join(rng.choices(MARKDOWN, k=20)) + "end"
        splitting = Splitting(separator=rng.choice([None, None, ";"]))
        trace, done = Trace("p", text, splitting=splitting), 0
        between = rf"(\s|</?think>|{splitting.separator or ' '})*"
        for step, (start, end) in zip(trace.steps, trace.spans, strict=True):
            assert done <= start < end and re.fullmatch(between, text[done:start]), seed
            assert text[start:end].replace("\r\n", "\n") == step == step.strip(), seed
            done = end
        assert done == len(text), seed


def test_merging_and_dropping_lose_only_what_they_should():
    def letters(*texts):
        return re.sub(r"\s|</?think>", "", "".join(texts))

    for seed in range(500):
        rng = random.Random(seed)
        text, most = "".join(rng.choices(MARKDOWN, k=30)) + "end", rng.randint(1, 5)
        whole, few = Trace("p", text), Trace("p", text, splitting=Splitting(max_steps=most))
        assert len(few.steps) == min(most, len(whole.steps)), seed
        assert letters(*few.steps) == letters(text), seed
        edges = [edge for span in few.spans for edge in span]
        assert edges == sorted(edges) and set(edges) <= set(sum(whole.spans, ())), seed
        assert [letters(text[a:b]) for a, b in few.spans] == list(map(letters, few.steps)), seed
        answer = split_steps(text, Splitting(thoughts="drop", max_steps=most))
        assert letters(*answer) == letters(without_thought(text)), seed


@pytest.mark.parametrize("preset", ["paper", "r-prm"])
def test_only_the_models_last_word_outside_a_thought_is_the_verdict(preset):
    protocol = Protocol(**PRESETS[preset])
    wording, lines = protocol.wording, [protocol.verdict_line(side) for side in (False, True)]
    parts = [*lines, *wording, "<think>", "</think>", "[", "]", "CORRECT", "IN", "**", " ", "\n"]
    for seed in range(1000):
        rng = random.Random(seed)
        quoted = make_inert("".join(rng.choices(parts, k=8)), wording, ())
        assert find_verdict(quoted, wording) is None, seed
        correct = rng.random() < 0.5
        other = lines[not correct]
        text = f"{other}\n{quoted}\n.{lines[correct]}\n<think>{other}{rng.choice(['</think>', ''])}"
        found = find_verdict(text, wording)
        assert found.correct == correct, seed
        assert text[found.start : found.end] == protocol.marker(correct), seed
