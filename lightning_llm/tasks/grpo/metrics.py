"""What is logged of a rollout: its sums, each prompt's means, and a sample."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_llm.core.module.metrics import Sums, mean_of, with_count
from lightning_llm.core.module.rewards import Rewards
from lightning_llm.tasks.grpo.loss import Groups
from lightning_llm.tasks.grpo.rollouts import Rollout


def rollout_sums(rollout: Rollout, functions: Rewards, groups: Groups, has_tools: bool) -> Sums:
    of_each = {
        "completions/mean_length": rollout.own_lengths(),
        "completions/clipped_ratio": ~torch.tensor(rollout.stopped),
    }
    if functions.names:
        of_each["reward"] = functions.total(rollout.scores)
        of_each |= {"reward_std": groups.spreads, "frac_reward_zero_std": groups.spreads == 0}
    for name, scores in zip(functions.names, rollout.scores.T, strict=True):
        of_each |= {f"rewards/{name}/mean": scores, f"rewards/{name}/missing": scores.isnan()}
    sums = {key: total for name, values in of_each.items() for key, total in mean_of(name, values).items()}
    if has_tools:
        sums |= with_count("tools/call_frequency", rollout.calls, len(rollout.completions))
        sums |= with_count("tools/failure_frequency", rollout.failures, rollout.calls)
    return sums


def of_prompts(rollout: Rollout, functions: Rewards, copies: int) -> dict[str, Tensor]:
    """The means over each prompt's completions. The policy's loss would be about zero for any group."""
    scores = torch.cat([functions.total(rollout.scores)[:, None], rollout.scores], 1)
    reward, *others = scores.view(-1, copies, scores.shape[1]).nanmean(1).T
    by_function = {f"rewards/{name}": values for name, values in zip(functions.names, others, strict=True)}
    return {"reward": reward, "loss": -reward, **by_function}


def sample_rows(
    prompt: Any, completions: Sequence[list[int]], rewards: Tensor, groups: Groups, decode: Callable[[list[int]], Any]
) -> list[dict[str, Any]]:
    """For `samples.jsonl`, from the completions of a rollout's first group."""
    return [
        {
            "prompt": prompt,
            "completion": decode(ids),
            "reward": None if reward.isnan() else float(reward),
            "advantage": round(float(advantage), 4),
        }
        for ids, reward, advantage in zip(completions, rewards, groups.advantages, strict=False)
    ]
