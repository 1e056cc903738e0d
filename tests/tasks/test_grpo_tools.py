"""Rollouts of several turns: what is sampled, what is trained, and what rewards are shown."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_llm import GRPODataModule, GRPOModule, UserError
from tests.harness.tiny import check_same_weights
from tests.tasks.chats import PLAIN_SGD
from tests.tasks.judges import CALL, calling_model, echo, prompts
from tests.tasks.test_grpo import fit

RECORDS = prompts(4)
LONGEST = 24


def step(folder, steps=1, checkpoint=None, **settings):
    """The module, what its steps logged, and each completion's ids, messages and reward."""

    def noted(completion_ids, completions):
        seen.extend(zip(completion_ids, completions, rewards := [sum(ids) % 5 for ids in completion_ids], strict=True))
        return rewards

    seen, settings = (
        [],
        {"tools": [echo], "num_generations": 4, "max_completion_length": LONGEST} | PLAIN_SGD | settings,
    )
    module = GRPOModule(calling_model(folder / "base"), reward_funcs=noted, scale_rewards="none", **settings)
    data = GRPODataModule(RECORDS, max_length=64, batch_tokens=280, batches_per_step=2, shuffle=False)
    return module, fit(folder, module, data, steps, checkpoint), seen


def test_only_sampled_tokens_are_trained_in_the_context_of_the_results(tmp_path):
    _, record, seen = step(tmp_path)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "base"),
        AutoTokenizer.from_pretrained(tmp_path / "base"),
    )
    rewards = torch.tensor([reward for *_, reward in seen]).float().view(-1, 4)
    loss, tokens = 0, 0
    for number, ((ids, _, _), advantage) in enumerate(
        zip(seen, (rewards - rewards.mean(1, True)).flatten(), strict=True)
    ):
        asked = tokenizer.apply_chat_template(RECORDS[number // 4]["prompt"], [echo], add_generation_prompt=True)[
            "input_ids"
        ]
        log_probs = (
            model(torch.tensor([asked + ids])).logits[0, len(asked) - 1 : -1].log_softmax(1)[range(len(ids)), ids]
        )
        is_own, in_result = [], False
        for token in tokenizer.convert_ids_to_tokens(ids):
            is_own.append(not in_result)
            in_result = token != "<assistant>" if in_result else token == "</s>"
        loss, tokens = loss - advantage * log_probs[torch.tensor(is_own)].sum(), tokens + sum(is_own)
    (loss / tokens).backward()
    torch.testing.assert_close(record.gradients[0], [weight.grad for weight in model.parameters()], atol=1e-5, rtol=0)
    assert record.rows[0]["completions/mean_length"] == tokens / 16 < sum(len(ids) for ids, *_ in seen) / 16
    assert record.rows[0]["tools/call_frequency"] > 0.2
    assert max(len(ids) for ids, *_ in seen) <= LONGEST


def test_rewards_get_every_turn_and_the_rounds_end_at_their_limit(tmp_path):
    rounds = {}
    for limit in (None, 1):
        _, _, seen = step(tmp_path, max_tool_calling_iterations=limit, max_completion_length=48)
        rounds[limit] = max(sum("tool_calls" in message for message in messages[:-1]) for _, messages, _ in seen)
        assert all(messages[-1]["role"] == "assistant" for _, messages, _ in seen)
    assert rounds[None] > rounds[1] == 1
    ids, (calling, result, _), _ = next(each for each in seen if len(each[1]) == 3)
    assert calling["tool_calls"] == [{"type": "function", "function": {"name": "echo", "arguments": {"text": "hi"}}}]
    assert result == {"role": "tool", "name": "echo", "content": "hihi"}
    text = AutoTokenizer.from_pretrained(tmp_path / "base").decode(ids)
    assert CALL in text.partition("</s><tool>hihi</s><assistant>")[0]


def test_a_tool_that_raises_gives_the_model_an_error(tmp_path):
    def echo(text: str):
        """Fails.

        Args:
            text: Anything.
        """
        raise ValueError("no")

    _, record, seen = step(tmp_path, tools=echo, max_completion_length=48)
    assert record.rows[0]["tools/failure_frequency"] == 1
    assert {m["content"] for _, messages, _ in seen for m in messages if m["role"] == "tool"} == {"{'error': 'no'}"}


def test_the_budget_changes_no_completion_and_a_stored_rollout_keeps_its_results(tmp_path):
    whole, _, seen = step(tmp_path, 2, num_iterations=2)
    first, _, in_turns = step(tmp_path, 1, num_iterations=2, generation_batch_size=5, tool_workers=1)
    assert in_turns == seen == step(tmp_path, generation_memory="30kB")[2]
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    resumed, _, sampled = step(tmp_path, 2, tmp_path / "a.ckpt", num_iterations=2)
    assert sampled == []
    check_same_weights(resumed.state_dict(), whole.state_dict(), 1e-6)
    with pytest.raises(UserError, match=r"tools was echo .* and is now not set"):
        step(tmp_path, 2, tmp_path / "a.ckpt", num_iterations=2, tools=None)
