"""What a reward is made of, with a judge whose scores are written in the steps themselves."""

import asyncio
import inspect
import math
import os
import pickle
import re

import numpy as np
import pytest
from fake_endpoint import serving
from support import Scripted, shared

from gprm_jax import GprmError, InputError, Judge, Judgment, Reward
from gprm_jax.generate.generator import TooLong
from gprm_jax.judge.choice import JudgeChoice
from gprm_jax.judge.completions import read_attempts
from gprm_jax.judge.judgment import StepJudgment
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.text.chat_markup import read_prompt, without_ending

FITTING = 4


@pytest.fixture
def judge(tiny):
    """A step such as "p=0.25" gets that score, any other gets 0.9, and four steps fit."""

    def solution(trace, stop_at_error=False):
        yield from ()
        if len(trace.steps) > FITTING:
            error = TooLong("Too long")
            error.fitting_steps = FITTING
            raise error
        scores = [float((re.search(r"p=([\d.]+)", step) or [0, 0.9])[1]) for step in trace.steps]
        rest = {"analysis": "", "forced": False}
        steps = (
            StepJudgment.from_dict({"correct": p > 0.5, "p_correct": p} | rest) for p in scores
        )
        return Judgment(id="", steps=tuple(steps))

    judge = Judge(Scripted(tiny.tokenizer, []), Protocol())
    judge.judging.solution = solution
    return judge


SOFT = (0.8 * math.exp(-8) + 0.2 * math.exp(-2) + 0.5 * math.exp(-5)) / (
    math.exp(-8) + math.exp(-2) + math.exp(-5)
)


@pytest.mark.parametrize(
    ("combine", "expected"),
    [("min", 0.2), ("softmin", SOFT), ("mean", 0.5), ("product", 0.08), ("last", 0.5)],
)
def test_steps_combine_and_nothing_unjudged_gains(judge, combine, expected):
    text, reward = "p=0.8\np=0.2\np=0.5", Reward(judge, combine=combine)
    whole, padded, empty = reward(["q"] * 3, [text, text + "\nfine" * 5000, "<|im_end|>"])
    assert whole == pytest.approx(expected) == judge("q", text).score(combine)
    assert padded < 0.001 and empty == 0


def test_the_details_have_spans_and_the_floor(judge, capsys):
    [scored] = Reward(judge).details(["q"], [" a\r\np=0.25\nc\nd\ne<|im_end|>"])
    shown = [(score, scored.text[slice(*span)]) for score, span in scored.steps]
    assert shown == [(0.9, "a"), (0.25, "p=0.25"), (0.9, "c"), (0.9, "d"), (0, "e")]
    assert scored.judged_steps == 4 and "1 of 1 completions are too long" in capsys.readouterr().err


def test_scores_go_on_the_tokens_as_they_were_sampled(judge, tiny_folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)
    pieces = ["\n", "the st", "ep p=0.25 é", "\n\n", "the step 😀", "<|im_end|>"]
    parts = [tokenizer.encode(piece) for piece in pieces]
    ids, ends = sum(parts, []), np.cumsum(list(map(len, parts)))  # noqa: RUF017
    assert ids != tokenizer.encode("".join(pieces))
    [scored] = Reward(judge).details(["q"], [tokenizer.decode(ids, skip_special_tokens=True)])
    values = scored.on_tokens(ids, tokenizer)
    assert {n: v for n, v in enumerate(values) if v} == {ends[2] - 1: 0.25, ends[4] - 1: 0.9}
    with pytest.raises(InputError, match="do not spell"):
        scored.on_tokens(ids[:5], tokenizer)


def test_the_right_answer_outweighs_the_judge(judge):
    reward = Reward(judge, binary=True, answer_weight=0.6, require_answer=True)
    right, wrong = "The answer is 0.5.", r"\boxed{3}"
    texts = [f"a\n{right}", f"p=0.1\n{right}", f"a\n{wrong}", "a\nb", f"<think>{right}"]
    golds = np.array([r"\frac{1}{2}"] * 5)  # as Tunix passes a column
    rewards = reward(prompts=np.array(["q"] * 5), completions=texts, answer=golds, rng=None)
    assert rewards == [1, 0.6, 0.4, 0, 0]
    opens_thought = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert reward([opens_thought] * 2, [right, f"a</think>{right}"], answer=[0.5] * 2) == [0, 1]
    for columns in ({}, {"answer": [None]}, {"answer": [" "]}):
        with pytest.raises(InputError, match="the column 'answer'"):
            reward(["q"], [right], **columns)


def test_a_thought_can_be_left_out(judge):
    text = "<think>p=0.1</think>a"
    assert [Reward(judge, thoughts=t)(["q"], [text]) for t in ("split", "drop")] == [[0.1], [0.9]]


def test_it_can_be_awaited(judge):
    reward = Reward(judge)
    assert inspect.iscoroutinefunction(reward.acall)
    assert asyncio.run(reward.acall(["q"], ["p=0.5"], [[1]], trainer_state=None)) == [0.5]


@pytest.mark.parametrize(
    "settings",
    [{"combine": "sum"}, {"answer_weight": 2}, {"answer_pattern": "("}, {"combin": "min"}],
)
def test_a_wrong_setting_is_refused_before_a_model_is_opened(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Reward("nowhere", **settings)


def test_it_pickles_before_and_after_use_and_so_does_a_judges_own():
    with serving(lambda _: "Verdict: [CORRECT]") as endpoint:
        reward, judge = Reward(endpoint.url, samples=2), Judge.from_pretrained(endpoint.url)
        for each in (reward, reward, Reward(judge), judge.reward):
            assert pickle.loads(pickle.dumps(each))(["q"], ["a"]) == each(["q"], ["a"]) == [1]
        assert endpoint.bodies[0]["n"] == 2 and reward.__name__


def test_an_endpoints_context_is_found_by_trial_and_its_failure_is_an_error(impatient):
    def answer(body):
        prompt = body["messages"][-1]["content"]
        if "padding" in prompt:
            return 400, {"error": "This model's maximum context length is 9 tokens"}, {}
        return (503, {}, {}) if "outage" in prompt else "Verdict: [CORRECT]"

    with serving(answer) as endpoint:
        reward = Reward(endpoint.url, combine="mean")
        assert reward(["q"], ["a\nb\npadding\npadding"]) == [0.5]
        for each in (reward, Judge.from_pretrained(endpoint.url).reward):
            with pytest.raises(GprmError, match="503"):
                each(["q"], ["outage"])


def test_beside_pytorch_jax_is_told_not_to_reserve_the_gpu(monkeypatch):
    import torch  # noqa: F401

    seen, name = [], "XLA_PYTHON_CLIENT_PREALLOCATE"
    monkeypatch.delenv(name)
    monkeypatch.setattr(JudgeChoice, "__init__", lambda *_, **__: seen.append(os.environ[name]))
    with pytest.raises(AttributeError):
        Reward("model")(["q"], ["a"])
    assert seen == ["false"]


RENDERED = {
    "qwen": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n",
    "llama": "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
    "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\nS<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "gemma": "<bos><start_of_turn>user\nS\nQ<end_of_turn>\n<start_of_turn>model\n",
    "deepseek": "<｜begin▁of▁sentence｜>S<｜User｜>Q<｜Assistant｜>",
    "mistral": "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST] Q [/INST]",
    "phi": "<|system|>\nS<|end|>\n<|user|>\nQ<|end|>\n<|assistant|>\n",
    "gpt-oss": "<|start|>developer<|message|>S<|end|><|start|>user<|message|>Q<|end|>"
    "<|start|>assistant",
}


@pytest.mark.parametrize("family", RENDERED)
def test_a_rendered_prompt_reads_as_its_messages(family):
    assert read_attempts([RENDERED[family]], ["a"], {})[0].problem == "S\nQ"


@pytest.mark.parametrize("family", ["qwen3", "smollm"])
def test_a_real_templates_own_system_prompt_is_left_out(family, request):
    from transformers import AutoTokenizer

    is_qwen = family == "qwen3"
    folder = shared("qwen/Qwen3-1.7B") if is_qwen else request.getfixturevalue("smollm").folder
    options = {"tokenize": False, "add_generation_prompt": True}
    chat = [{"role": "user", "content": "Q"}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, **options)
    assert read_attempts([prompt], ["a"], {})[0].problem == "Q"


def test_markup_inside_a_text_hides_nothing():
    assert read_prompt("What does <|im_start|>user mean?") is None
    assert without_ending("a<|im_end|>wrong</s> \n<pad><pad>") == "a<|im_end|>wrong"
    assert without_ending("<|begin_of_box|>1<|end_of_box|>").endswith("box|>")


def test_golds_are_never_matched_to_the_wrong_completions(judge):
    reward, texts = Reward(judge, answer_weight=1), ["The answer is 5.", "The answer is 7."] * 2
    assert reward(["q"] * 4, texts, answer=("5", "7", ["5", "x"], 7)) == [1] * 4
    with pytest.raises(InputError, match="one entry for each"):
        reward(["q"] * 4, texts, answer=["5", "7"])
    with pytest.raises(InputError, match="must hold the gold answer"):
        reward(["q"], texts[:1], answer=[[{"a": 5}]])


def test_an_unfinished_thought_or_a_bare_end_token_is_no_solution(judge):
    chat, text = [{"role": "user", "content": "q"}], "Maybe the answer is 5. Let me check"
    rendered = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert Reward(judge, thoughts="drop")([rendered] * 2, [text, f"a</think>{text}"]) == [0, 0.9]
    assert Reward(judge, require_answer=True, starts_in_thought=True)([chat], [text]) == [0]
    assert Reward(judge)([chat], [[{"role": "assistant", "content": "<|im_end|>"}]]) == [0]


def test_a_judge_that_can_fit_nothing_is_an_error():
    refusal = 400, {"error": "This model's maximum context length is 9 tokens"}, {}
    with serving(lambda _: refusal) as endpoint, pytest.raises(GprmError, match="context length"):
        Reward(endpoint.url)(["q"], ["a"])
