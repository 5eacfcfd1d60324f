"""What a reward is made of, with a judge whose scores are written in the steps themselves."""

import asyncio
import inspect
import math
import multiprocessing
import os
import pickle
import re
from functools import partial

import numpy as np
import pytest
from fake_endpoint import serving
from support import Scripted, shared

from gprm_jax import GprmError, InputError, Judge, Judgment, Reward, run_recipe, verl_reward
from gprm_jax.generate.generator import TooLong
from gprm_jax.judge.choice import JudgeChoice
from gprm_jax.judge.completions import RewardSettings, read_attempts
from gprm_jax.judge.judgment import StepJudgment
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.text.chat_markup import lacks_ending, read_prompt, response_in, without_ending

FITTING = 4
RIGHT, WRONG = "The answer is 5.", "The answer is 7."
of_steps = partial(Reward, require_answer=False)


@pytest.fixture
def judge(tiny):
    """A step such as "p=0.25" gets that score, any other gets 0.9, and four steps fit.

    One with "forced" in it gets its score without a verdict of the judge's own.
    """

    def solution(trace, stop_at_error=False):
        yield from ()
        if len(trace.steps) > FITTING:
            error = TooLong("Too long")
            error.fitting_steps = FITTING
            raise error
        scores = [float((re.search(r"p=([\d.]+)", step) or [0, 0.9])[1]) for step in trace.steps]
        steps = (
            StepJudgment(correct=p > 0.5, p_correct=p, analysis="", forced="forced" in step)
            for p, step in zip(scores, trace.steps, strict=True)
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
    text, reward = "p=0.8\np=0.2\np=0.5", of_steps(judge, combine=combine)
    whole, padded, empty = reward(["q"] * 3, [text, text + "\nfine" * 5000, "<|im_end|>"])
    assert whole == pytest.approx(expected) == judge("q", text).score(combine)
    assert padded < 0.001 and empty == 0


def test_the_details_have_spans_and_the_floor(judge, capsys):
    [scored] = of_steps(judge).details(["q"], [" a\r\np=0.25\nc\nd\ne<|im_end|>"])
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
    [scored] = of_steps(judge).details(["q"], [tokenizer.decode(ids, skip_special_tokens=True)])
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
    assert [of_steps(judge, thoughts=t)(["q"], [text]) for t in ("split", "drop")] == [[0.1], [0.9]]


def test_it_can_be_awaited(judge):
    reward = of_steps(judge)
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
            assert pickle.loads(pickle.dumps(each))(["q"], [RIGHT]) == each(["q"], [RIGHT]) == [1]
        assert endpoint.bodies[0]["n"] == 2 and reward.__name__


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_process_that_is_forked_while_the_judge_opens_does_not_wait_for_it(judge):
    reward = Reward(judge)
    child = multiprocessing.get_context("fork").Process(target=reward, args=([], []), daemon=True)
    with reward._opening:
        child.start()
    child.join(60)
    assert child.exitcode == 0


def test_an_endpoints_context_is_found_by_trial_and_its_failure_is_an_error(impatient):
    def answer(body):
        prompt = body["messages"][-1]["content"]
        if "padding" in prompt:
            return 400, {"error": "This model's maximum context length is 9 tokens"}, {}
        return (503, {}, {}) if "outage" in prompt else "Verdict: [CORRECT]"

    with serving(answer) as endpoint:
        reward = of_steps(endpoint.url, combine="mean")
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
    assert read_attempts([RENDERED[family]], ["a"], {}, RewardSettings())[0].problem == "S\nQ"


@pytest.mark.parametrize("family", ["qwen3", "smollm"])
def test_a_real_templates_own_system_prompt_is_left_out(family, request):
    from transformers import AutoTokenizer

    is_qwen = family == "qwen3"
    folder = shared("qwen/Qwen3-1.7B") if is_qwen else request.getfixturevalue("smollm").folder
    options = {"tokenize": False, "add_generation_prompt": True}
    chat = [{"role": "user", "content": "Q"}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, **options)
    assert read_attempts([prompt], ["a"], {}, RewardSettings())[0].problem == "Q"


def test_markup_inside_a_text_hides_nothing():
    assert read_prompt("What does <|im_start|>user mean?") is None
    assert without_ending("a<|im_end|>wrong</s> \n<pad><pad>") == "a<|im_end|>wrong"
    assert without_ending("<|begin_of_box|>1<|end_of_box|>").endswith("box|>")


def test_golds_are_never_matched_to_the_wrong_completions(judge):
    reward, texts = Reward(judge, answer_weight=1), ["The answer is 5.", "The answer is 7."] * 2
    assert reward(["q"] * 4, texts, answer=("5", "7", ["5", "x"], 7)) == [1] * 4
    assert Reward(judge)(["q"], texts[:1], answer=[["5"]]) == [1]
    with pytest.raises(InputError, match="alternatives or the parts"):
        Reward(judge)(["q"], texts[:1], answer=[["5", "7"]])
    with pytest.raises(InputError, match="one entry for each"):
        reward(["q"] * 4, texts, answer=["5", "7"])
    with pytest.raises(InputError, match="must hold the gold answer"):
        reward(["q"], texts[:1], answer=[[{"a": 5}]])


def test_an_unfinished_thought_or_a_bare_end_token_is_no_solution(judge):
    chat, text = [{"role": "user", "content": "q"}], "Maybe the answer is 5. Let me check"
    rendered = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert of_steps(judge, thoughts="drop")([rendered] * 2, [text, f"a</think>{text}"]) == [0, 0.9]
    assert Reward(judge, require_answer=True, starts_in_thought=True)([chat], [text]) == [0]
    assert of_steps(judge)([chat], [[{"role": "assistant", "content": "<|im_end|>"}]]) == [0]


def test_a_judge_that_can_fit_nothing_is_an_error():
    refusal = 400, {"error": "This model's maximum context length is 9 tokens"}, {}
    with serving(lambda _: refusal) as endpoint, pytest.raises(GprmError, match="context length"):
        Reward(endpoint.url)(["q"], ["a"])


@pytest.fixture(params=["Reward", "judge.reward", "verl_reward"])
def pay(request, judge, monkeypatch):
    """A function of completions and a gold, which calls a reward as its trainer would."""
    monkeypatch.setattr("gprm_jax.reward.reward._verl_rewards", {})

    def pay(texts, gold=None, **settings):
        prompts, columns = ["q"] * len(texts), {"answer": [gold] * len(texts)} if gold else {}
        if request.param == "Reward":
            return Reward(judge, **settings)(prompts, texts, **columns)
        if request.param == "judge.reward":
            return judge.reward(prompts, texts, **columns, **settings)
        settings |= {"ground_truth": gold, "extra_info": {"prompt": "q"}, "model": judge}
        return [verl_reward("set", text, **settings)["score"] for text in texts]

    return pay


UNFINISHED = [
    "",
    "p=1 I give up.",
    "p=1 A first step",
    "p=1 So it is \\boxed{5",
    f"<think>p=1 {RIGHT}",
    f"p=1 {RIGHT}\n<think>p=1 Or is",
]


@pytest.mark.parametrize("gold", [None, "5"])
def test_what_is_unfinished_gets_nothing(pay, gold):
    assert pay(UNFINISHED, gold) == [0] * len(UNFINISHED) and pay([RIGHT], gold)[0] >= 0.9


def test_with_a_gold_nothing_outranks_a_right_solution_that_the_judge_passes(pay):
    gamed = [f"p=1 merged {RIGHT}", f"p=1 a\np=1 {RIGHT}\n" * 2, "p=1 pad\n" * 9 + RIGHT]
    assert pay([f"p=0.6 a\np=0.7 {RIGHT}", *gamed], "5") == [1, 1, 1, 0.5]


def test_a_wrong_answer_gets_nothing_and_so_never_beats_a_right_one(pay):
    texts = [f"p=0 a\n{RIGHT}", f"p=1 {WRONG}", f"p=0 a\n{WRONG}", f"p=1 {RIGHT}\np=1 {WRONG}"]
    assert pay(texts, "5") == [0.5, 0, 0, 0]


def test_a_forced_verdict_earns_nothing(pay, capsys):
    text = f"p=1 forced\n{RIGHT}"
    assert pay([text]) == [0] and pay([text], "5") == [0.5]
    assert "wrote no verdict" in capsys.readouterr().err


def test_a_task_without_final_answers_says_so_with_one_argument(pay, capsys):
    assert pay(["p=0.75 ls", "<think>p=1 Or is"], require_answer=False)[0:2] == [0.75, 0]
    assert "Every reward is 0" not in capsys.readouterr().err


@pytest.mark.parametrize("ending", [r"\boxed{1", "<answer>1"])
def test_an_unclosed_answer_is_a_cut_even_where_no_answer_is_required(pay, ending):
    texts = [f"{RIGHT} {ending}", f"<think>I begin {ending}</think>{RIGHT}"]
    assert pay(texts, require_answer=False) == [0, 0.9]


def test_a_batch_without_any_answer_is_reported_and_single_samples_now_and_then(judge, capsys):
    reward = Reward(judge)

    def warnings(*batches):
        for batch in batches:
            reward(["q"] * len(batch), batch)
        return capsys.readouterr().err.count("require_answer=False")

    assert warnings(["a"], ["a"]) == 1 and warnings(["a", "b"], ["a", "b"]) == 2
    assert warnings(["a", f"p=0 {RIGHT}"], [], *[["a"]] * 63) == 0 and warnings(["a"]) == 1


END = 99


@pytest.mark.parametrize(
    ("told", "cut_off"),
    [
        ({"finish_reason": ["stop", "length", None]}, [1]),
        ({"completion_ids": [[1, END], [1, 2, 3], [2, END]]}, [1]),
        ({"completion_ids": [[1, END], [1, 2, END], [2, END]]}, []),
        ({"completion_ids": [[1, END], [1, 2, 3], [2, 2, 3]]}, [1, 2]),
        ({"completion_ids": [[1, END], [1, 2, 3], [2, 2, END]]}, [1]),
        # These ids have no end token, so they show nothing.
        ({"completion_ids": [[1, 7], [1, 7, 3], [2, 7]]}, []),
        ({"completion_ids": [[1, 7], [1, 2, 3], [2, 8]]}, []),
    ],
)
def test_a_completion_that_was_cut_off_after_its_answer_gets_nothing(judge, told, cut_off):
    for reward in (Reward(judge), judge.reward):
        rewards = reward(["q"] * 3, [RIGHT] * 3, answer=["5"] * 3, **told)
        assert rewards == [n not in cut_off for n in range(3)]


def test_the_trainers_limit_shows_every_cut(judge, capsys):
    reward, ids = Reward(judge, max_completion_length=2), np.array([[1, 2], [3, 4]])
    assert asyncio.run(reward.acall(["q"] * 2, [RIGHT] * 2, ids)) == [0, 0]
    assert "2 were cut off" in capsys.readouterr().err


def test_a_completion_that_ends_by_itself_at_the_limit_is_not_cut_off(judge):
    reward = Reward(judge, max_completion_length=3)
    assert reward(["q"] * 3, [RIGHT] * 3, [[1, END], [1, 2, END], [1, 2, 3]]) == [0.9, 0.9, 0]
    assert reward(["q"] * 2, [RIGHT] * 2, [[1, 7], [7, 2, 7]]) == [0.9, 0]


@pytest.mark.parametrize(
    ("options", "text", "gold", "expected"),
    [
        ({"answer_weight": 0}, WRONG, "5", 0.9),
        ({"answer_weight": 0.5, "binary": True}, WRONG, "5", 0.5),
        ({"combine": "last"}, f"p=0.1\n{RIGHT}", None, 0.9),
        ({"thoughts": "drop"}, f"<think>p=0.1</think>{RIGHT}", None, 0.9),
        ({"starts_in_thought": True}, RIGHT, None, 0),
        ({"answer_pattern": r"=> (\d)"}, "=> 5", "5", 1),
    ],
)
def test_the_options_work_alike_everywhere(pay, options, text, gold, expected):
    assert pay([text], gold, **options) == [expected]


def test_an_option_is_never_taken_for_a_column_nor_a_column_for_an_option(judge):
    assert judge.reward(["q"], [RIGHT], thoughts=["Hm."], binary=np.array([1])) == [0.9]
    with pytest.raises(InputError, match="combine"):
        judge.reward(["q"], [RIGHT], combine="sum")
    with pytest.raises(InputError, match="answer_weight is an option"):
        Reward(judge)(["q"], [RIGHT], answer=["7"], answer_weight=0)


@pytest.mark.parametrize(
    "columns",
    [
        {"ground_truth": [5], "model_answer": [7]},
        {"Answer": [5], "answer_type": ["integer"]},
        {"GT": [5]},
        {"answer": [5], "correct_answer": ["5"]},
        {"reward_model": [{"style": "rule", "ground_truth": "5"}]},
        {"answer": ["2 + 3 = 5\n#### 5"], "gold": ["5"]},
        {"answer": ["5"], "gold": [None], "solution": ["print(7)"]},
    ],
)
def test_a_gold_is_found_under_its_usual_names(judge, columns):
    assert [Reward(judge)(["q"], [text], **columns) for text in (RIGHT, WRONG)] == [[1], [0]]


DOUBTFUL = [
    *("solution", "Label", "gt_answer", "correct_answer", "reference_answer", "reference"),
    *("answers", "ground_truths", "answerKey", "expected_output"),
]


@pytest.mark.parametrize(
    "columns",
    [
        {"answer": ["7"], "target": ["5"]},
        {"answer": ["7"], "correct_answer": ["5"]},
        {"answer": [None], "model_answer": ["5"]},
        *({name: [5]} for name in DOUBTFUL),
    ],
)
def test_a_column_that_may_or_may_not_be_the_gold_must_be_named(judge, columns):
    def by_class(texts, **options):
        return Reward(judge, **options)(["q"], texts, **columns)

    for reward in (by_class, partial(judge.reward, ["q"], **columns)):
        with pytest.raises(InputError, match="answer_column"):
            reward([RIGHT])
        assert reward([RIGHT], answer_column=[*columns][-1]) == [1]
        assert reward([WRONG], answer_weight=0) == [0.9]
        with pytest.raises(InputError, match="was not passed"):
            reward([RIGHT], answer_column="absent")


def test_a_row_without_a_gold_is_paid_by_the_judge(judge):
    assert (
        Reward(judge)(["q"] * 4, [WRONG] * 4, answer=["5", None, "", math.nan]) == [0] + [0.9] * 3
    )


def test_verls_gold_and_finish_reason_may_be_in_its_extra_info(judge):
    def paid(**info):
        info |= {"prompt": "q", "key": "5"}
        return verl_reward("set", RIGHT, "7", info, model=judge, answer_column="key")

    assert paid() == {"score": 1, "process": 1, "acc": 1}
    assert paid(finish_reason="length")["score"] == 0


@pytest.mark.parametrize("finish_reason", ["stop", "length"])
def test_an_endpoint_that_writes_no_verdict_pays_nothing(finish_reason):
    choice = {"index": 0, "message": {"content": "Hm."}, "finish_reason": finish_reason}
    with serving(lambda _: (200, {"choices": [choice]}, {})) as endpoint:
        assert Reward(endpoint.url)(["q"], [RIGHT]) == [0]


def test_a_policys_reward_cannot_train_a_judge(judge, tmp_path):
    for reward in (Reward(judge), judge.reward, "verdict"):
        with pytest.raises(InputError, match="function of one Rollout"):
            run_recipe("smoke", tmp_path / "run", reward=reward)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "wrap", ["{} Why?", "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"]
)
@pytest.mark.parametrize("start", ["", "\ufffd"])
def test_a_response_is_found_after_a_prompt_that_was_cut_from_the_left(wrap, start):
    prompt = wrap.format("The same again. " * 500)
    for response in (RIGHT, f"wrong {prompt[-60:]}{RIGHT}", f"wrong {prompt}{RIGHT}"):
        assert response_in(start + prompt[-999:] + response, prompt) == response
    assert response_in("Something else. " * 9, prompt) is None


def test_a_turn_without_its_end_token_is_cut_off_where_special_tokens_are_kept():
    for prompt in RENDERED.values():
        assert lacks_ending(prompt, RIGHT) and not lacks_ending(prompt, f"{RIGHT}</s>")
    assert not any(lacks_ending(p, RIGHT) for p in ("q", "user\nq\nassistant\n", "Is [INST] ok?"))
