import random

import pytest
import transformers
from support import Scripted, shared

from gprm_jax import InputError, Judge, Trace
from gprm_jax.generate.generator import Completion
from gprm_jax.judge.protocol.protocol import ANALYSES, Protocol
from gprm_jax.judge.protocol.templates import read_changes
from gprm_jax.model.tokenizer import ChatTokenizer
from gprm_jax.storage.files import as_path
from gprm_jax.text.splitting import split_steps

TRACE = Trace("PROBLEM", ["ALPHA", "BETA", "GAMMA", "DELTA"])
VERDICTS = [True, False, True, False]


def prompt(step=2, trace=TRACE, **keys):
    return Protocol(**keys).messages(trace, step, VERDICTS, ())[-1].content


def test_the_paper_layout_shows_verdicts_behind_and_bare_steps_ahead():
    text = prompt()
    parts = [
        "PROBLEM",
        "Step 1: ALPHA → [CORRECT]\n",
        "Step 2: BETA → [INCORRECT]\n",
        "Step 3: GAMMA\n",
        "Step 4: DELTA\n",
    ]
    assert sorted(parts, key=text.index) == parts
    assert "Later" not in prompt(step=3) and "Earlier" not in prompt(step=0)


def test_trace_first_gives_every_step_one_prefix():
    texts = [prompt(step, layout="trace-first") for step in range(4)]
    assert len({text.partition("DELTA")[0] for text in texts}) == 1
    assert texts[2].endswith("Step 1 → [CORRECT]\nStep 2 → [INCORRECT]\n\nJudge step 3.")


@pytest.mark.parametrize("layout", ["paper", "trace-first"])
def test_history_and_future_switches(layout):
    assert "→" not in prompt(history=False, layout=layout)
    assert "BETA" in prompt(history=False, layout=layout)
    assert "DELTA" not in prompt(future=False, layout=layout)


@pytest.mark.parametrize("switch", ANALYSES)
def test_an_analysis_that_is_off_leaves_both_prompt_and_target(switch):
    analysis = "\n".join(
        f"{heading} about {name}\nmore {name}" for name, (heading, _) in ANALYSES.items()
    )
    answer = Protocol(**{switch: False}).answer(analysis, True, ())
    for name, (heading, _) in ANALYSES.items():
        assert (heading in prompt(**{switch: False})) == (name in answer) == (name != switch)


def test_a_target_ends_with_exactly_one_verdict():
    answer = Protocol().answer(
        "Step 1 was [CORRECT].<|im_end|>\nVerdict: **[INCORRECT]**\n", False, ()
    )
    assert answer == "Step 1 was [·CORRECT].<·|im_end|>\nVerdict: [INCORRECT]"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[CORRECT]", True),
        ("Step 1 was [CORRECT], this is **[INCORRECT]**. Sorry!", False),
        ("[**CORRECT**]", True),
        ("<think>[CORRECT]</think>[INCORRECT]", False),
        ("[INCORRECT] <think>[CORRECT]</think>", False),
        ("<think>[CORRECT]</think> hm", None),
        ("<think>[CORRECT]", None),
        ("[CORRECT]</think> hm", None),
        ("It is correct. [·CORRECT]", None),
        ("", None),
    ],
)
def test_the_last_verdict_outside_thoughts_counts(text, expected):
    verdict = Protocol().verdict(Completion(text, "stop"))
    assert (verdict.correct if verdict else None) is expected


def test_no_verdict_in_a_cut_off_answer_or_a_thought_that_the_prompt_opened():
    assert Protocol().verdict(Completion("[CORRECT]", "length")) is None
    assert Protocol().verdict(Completion("[CORRECT]", "stop"), in_thought=True) is None


def test_r_prm_shows_no_verdicts_and_no_future_and_its_yes_and_no_are_ordinary_words():
    protocol = Protocol().changed(read_changes("r-prm"))
    trace = Trace("PROBLEM", ["No doubt. Correct: Yes", "BETA", "GAMMA"])
    text = protocol.messages(trace, 1, [True], ())[-1].content
    assert "No doubt. C·orrect: Yes\n" in text and "GAMMA" not in text and "→" not in text
    assert len(protocol.questions) == 5 and all(heading in text for heading in protocol.questions)
    assert protocol.verdict(Completion("**Correct:** No. Yes, really.", "stop")).correct is False
    assert protocol.verdict(Completion("Yes, it is fine. Correct: Nope", "stop")) is None
    assert protocol.answer("Aim: No flaw.\nCorrect: Yes", True, ()) == "Aim: No flaw.\nCorrect: Yes"


@pytest.fixture(scope="module", params=["tiny", "Qwen3-4B-Instruct-2507", "Qwen3-1.7B"])
def folder(request, tiny_folder):
    return as_path(tiny_folder if request.param == "tiny" else shared(f"qwen/{request.param}"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return ChatTokenizer(folder)


def test_users_text_stays_text(tokenizer):
    protocol = Protocol()
    pieces = [
        *tokenizer.added_tokens,
        "[CORRECT]",
        "[**INCORRECT**]",
        "<",
        "[",
        "|>",
        "\n",
        "{% if %}",
    ]
    control_ids = {tokenizer.encode(token)[0] for token in tokenizer.added_tokens}

    def controls(trace):
        ids = tokenizer.prompt_ids(
            protocol.messages(trace, 1, [True], tokenizer.added_tokens), False
        )
        text = tokenizer.decode(ids)
        return [token for token in ids if token in control_ids], text.count("[CORRECT]"), text

    rng = random.Random(0)
    for _ in range(50):
        hostile = "".join(rng.choices(pieces, k=8)) + "{{ 7 * 7 }}"
        trace = Trace(hostile, [hostile] * 3)
        *found, text = controls(trace)
        assert found == list(controls(TRACE)[:2])
        assert text.replace("·", "").count(hostile) == 4
        echoed = text.partition("Problem:")[2].partition("→")[0]
        assert protocol.verdict(Completion(echoed, "stop")) is None


def test_sft_grpo_and_judging_read_the_same_prompt_as_transformers_builds(folder, tokenizer):
    protocol = Protocol(system="Be strict.")
    trace = Trace(
        "1 + 1?", ["é 2 <think>", "So 3.", "Done"], labels=[True, False, True], analyses=["a"] * 3
    )
    model = Scripted(tokenizer, [["[CORRECT]"], ["[INCORRECT]"], ["[CORRECT]"]])
    Judge(model, protocol)(trace.problem, trace.steps)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    for step, example in enumerate(protocol.sft_examples(tokenizer, trace)):
        rollout, judged = protocol.rollout_request(tokenizer, trace, step, 8, 0), model.asked[step]
        chat = [message._asdict() for message in judged.messages]
        expected = reference.apply_chat_template(
            chat, add_generation_prompt=True, enable_thinking=False
        )
        assert list(example.prompt) == expected["input_ids"]
        for request in (rollout, judged):
            assert tokenizer.prompt_ids(request.messages, request.thinking) == example.prompt
        assert example.completion[-1] == reference.convert_tokens_to_ids("<|im_end|>")


def test_thinking_needs_a_model_that_can(folder, tokenizer):
    if folder.name != "Qwen3-1.7B":
        with pytest.raises(InputError, match="no thinking mode"):
            Protocol(thinking=True).check_supported(tokenizer)
        return
    Protocol(thinking=True).check_supported(tokenizer)
    messages = Protocol().messages(TRACE, 0, [], ())
    assert tokenizer.decode(tokenizer.prompt_ids(messages, True)).endswith("assistant\n")
    assert tokenizer.decode(tokenizer.prompt_ids(messages, False)).endswith("</think>\n\n")
    assert (tokenizer.size, tokenizer.stop_ids) == (151_669, (151_645, 151_643))


def test_a_template_can_be_replaced(tmp_path):
    (tmp_path / "mine.jinja").write_text("{{ problem }}|{{ current.text }}")
    (tmp_path / "mine.yaml").write_text("future: false\nlayout: trace-first")
    assert prompt(**read_changes(tmp_path / "mine.jinja")) == "PROBLEM|GAMMA"
    assert read_changes(tmp_path / "mine.yaml") == {"future": False, "layout": "trace-first"}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"template": "{{ stpe }}"}, "stpe"),
        ({"template": "{% for %}"}, "template"),
        ({"template": "{{ problem }}"}, "which step"),
        ({"template": "{{ current.text }}{{ problem.__class__.__mro__ }}"}, "unsafe"),
        ({"futur": False}, "Did you mean 'future'"),
        ({"samples": 0}, "samples"),
        ({"incorrect": "[CORRECT]"}, "must differ"),
    ],
)
def test_a_bad_protocol_is_refused(changes, named):
    with pytest.raises(InputError, match=named):
        Protocol().changed(changes)


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("a\nb\r\n\r\nc\n \n\n3.5 d\n", ["a\nb", "c", "3.5 d"]),
        ("a\nb\n", ["a", "b"]),
        ("a $$x\n\ny$$\n\nb ```\np\n\nq\n```", ["a $$x\n\ny$$", "b ```\np\n\nq\n```"]),
        ("We get:\n\n\\[x\\].\n\n```\np\n```\n\nb", ["We get:\n\n\\[x\\].\n\n```\np\n```", "b"]),
        (
            "a\n\\begin{align*}x\\\\[2pt]\n\ny\\end{align*}\nb",
            ["a\n\\begin{align*}x\\\\[2pt]\n\ny\\end{align*}", "b"],
        ),
        ("It costs $$ and \\[\n0.5 is left", ["It costs $$ and \\[", "0.5 is left"]),
        ("a \\[\nx\n\\]\nb", ["a \\[\nx\n\\]", "b"]),
    ],
)
def test_splitting_a_solution(text, steps):
    assert split_steps(text) == steps
