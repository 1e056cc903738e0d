"""The shipped rewards, and how anyone's are found, called and checked."""

import asyncio
import json
import math
import sys
from functools import partial

import numpy as np
import pytest
import torch

import lightning_llm
from lightning_llm import UserError, length_reward, numeric_answer_reward, think_format_reward
from lightning_llm.core.module.rewards import Rewards
from lightning_llm.tasks.grpo.loss import PolicyLoss


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or maybe 8", 7, 0),
        ("It costs $1,234.50", "2 * 617.25 = <<2*617.25=1234.5>>\n#### 1234.5", 1),
        ("#### 18 dollars for 2 days", "18", 1),
        ("So \\boxed{1{,}000} of 3", 1000.0, 1),
        ("\\boxed{\\frac{1}{2}}", ".5", 1),
        ("3/4", 0.75, 1),
        ("1/0", "1", 0),
        ("It fell to −5", "-5", 1),
        ("a loss of -$5", -5, 1),
        ("5", "-5", 0),
        ("10-5", "5", 1),
        ("1,2,3", "3", 1),
        ("答案是-４２。", "-42", 1),
        ("0.00001", 1e-5, 1),
        ("2.5e3", "2500", 1),
        ("1e999999999", "1", 0),
        ("<think>7</think><answer>8</answer> 7", "<answer>8</answer>", 1),
        ("<think>It is 7", "7", 0),
        ("9" * 5000, "9", 0),
        ("", "0", 0),
        ("7", "seven", None),
        ("7", None, None),
        ("42", "It is 42 apples.", 1),
        *(
            ("5", unclear, None)
            for unclear in ("1250,5", "1.200.005", "1 005", "(5)", "5-", "5\\pi", "#DIV/0!", "2+3=5")
        ),
    ],
)
def test_the_final_number_must_equal_the_answers(completion, answer, reward):
    message = [{"role": "assistant", "content": completion}]
    assert numeric_answer_reward([completion, message], [answer, answer]) == [reward, reward]


def test_every_gsm8k_solution_earns_its_own_answer_and_no_other(real_data):
    solutions = [json.loads(line)["answer"] for line in (real_data / "math/gsm8k_test.jsonl").read_bytes().splitlines()]
    numbers = [int(solution.split("####")[1].replace(",", "")) for solution in solutions]
    assert set(numeric_answer_reward([f"The answer is {number}." for number in numbers], solutions)) == {1}
    assert set(numeric_answer_reward([str(number + 1) for number in numbers], solutions)) == {0}


def test_the_format_is_one_thought_and_then_one_answer():
    right = ["<think>a\nb</think><answer>c</answer>", " <think></think>\n<answer>c</answer>\n"]
    wrong = ["<answer>c</answer>", "<think>a</think><answer> </answer>", right[0] + "d", right[0] * 2, right[0][:-1]]
    assert think_format_reward(right + wrong) == [1] * 2 + [0] * 5


def test_the_length_penalty_equals_trls():
    from trl.rewards import get_soft_overlong_punishment

    ids = [[1] * length for length in (1, 80, 85, 100)]
    assert length_reward(ids, 100) == get_soft_overlong_punishment(100, 20)(ids) == [0, 0, -0.25, -1]


def score(*functions, records=({"Answer": 1}, {"other": 2}), weights=None):
    rewards = Rewards(functions, weights)
    return rewards.total(rewards.score({"completions": ["a", "b"]}, records, ["a.jsonl:7"])).tolist()


def test_functions_get_the_fields_and_may_return_arrays_or_be_asynchronous():
    async def later(completions, missing=10):
        return np.array([missing, 20])

    def of_fields(answer, **others):
        assert others == {"completions": ["a", "b"], "Answer": [1, None], "other": [None, 2]}
        return answer

    assert score(later, of_fields, lambda: torch.tensor([True, False]), weights=[1, 2, 0.5]) == [12.5, 20]
    assert Rewards([later, partial(later, missing=1)], None).names == ["later-1", "later-2"]
    assert score(of_fields) == pytest.approx([1, math.nan], nan_ok=True)


def test_an_asynchronous_function_keeps_its_semaphore_between_calls():
    one_at_a_time = asyncio.Semaphore(1)

    async def ask(text):
        async with one_at_a_time:
            await asyncio.sleep(0)
            return len(text)

    async def judge(completions):
        return await asyncio.gather(*map(ask, completions))

    assert [score(judge), score(judge)] == [[1, 1]] * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: [1, math.nan], "returned 'nan' for completion 2"),
        (lambda: [math.inf, 1], "returned 'inf' for completion 1"),
        (lambda: ["1", "0"], "returned '1' for completion 1"),
        (lambda: [[1], [2]], "for completion 1"),
        (lambda: [1], "returned 1 values for 2 completions"),
        (lambda: 1.0, "returned one float"),
        (lambda: None, "returned None"),
        (lambda: {}["key"], r"raised KeyError at .*test_grpo_rewards.py:\d+"),
        (lambda solution: [1, 1], "takes solution, but their fields are: Answer, other"),
    ],
)
def test_a_faulty_function_is_named_with_its_fault_and_the_records(function, message):
    with pytest.raises(UserError, match=f"<lambda> failed on the records at a.jsonl:7: it .*{message}"):
        score(function)


def test_an_import_path_may_name_a_file_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "own_rewards.py").write_text("LIMIT = 3\ndef size(completions): return [LIMIT, 4]\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert score("own_rewards.size") == [3, 4]
    for name, message in (("sise", "cannot be imported"), ("LIMIT", "is not a function")):
        with pytest.raises(UserError, match=f"own_rewards.{name}.* {message}"):
            score(f"own_rewards.{name}")


def test_a_missing_reward_is_left_out_of_its_group_and_equal_rewards_have_no_advantage():
    rewards = torch.tensor([[1, math.nan, 3], [0.1] * 3, [math.nan, 5, math.nan], [math.nan] * 3], dtype=torch.float64)
    advantages, spreads = PolicyLoss(8).compare(rewards)
    unit = 1 / (2**0.5 + 1e-4)
    assert advantages[:3].tolist() == pytest.approx([-unit, 0, unit])
    assert not advantages[3:].any()
    # On some processors torch's square root differs from Python's in the last bit.
    assert spreads.tolist() == pytest.approx([2**0.5, 0], rel=1e-15, abs=0)


@pytest.mark.parametrize(
    ("answer", "completion", "reward"),
    [
        (r"2\pi", r"The circumference is $\pi \cdot 2$.", 1),
        (r"2\pi", r"<think>Is it $\boxed{2\pi}$?</think><answer>2</answer>", 0),
        (r"2\pi", r"<answer>2 \pi</answer>", 1),
        (r"So it is $\boxed{\frac{\sqrt{2}}{2}}$.", r"\boxed{1/\sqrt{2}}", 1),
        (r"(x+1)^2", r"I get $x^2 + 2x + 1$", 1),
        (r"\{1, 2\}", r"\boxed{\{2, 1\}}", 1),
        (r"[0, 1)", r"\boxed{[0, 1]}", 0),
        ("She has 3 + 4 = 7 left.\n#### 1,000", "The total is 1000.", 1),
        (0.5, r"\frac12", 1),
        ("7", "", 0),
        ("Nobody knows this", "7", None),
        (None, "7", None),
    ],
)
def test_the_maths_reward_knows_formulas(answer, completion, reward):
    assert lightning_llm.math_answer_reward([[{"role": "assistant", "content": completion}]], [answer]) == [reward]
