"""Training on groups of sampled completions."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import orjson
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.compat.lightning import attached_trainer
from lightning_llm.console import say
from lightning_llm.core.module.metrics import ByRecord, Sums, by_record, mean_of
from lightning_llm.core.module.rewards import Functions, Rewards
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.options import ModuleOptions
from lightning_llm.errors import UserError, require_positive
from lightning_llm.modeling.generation.sampling import Sampling
from lightning_llm.modeling.transfer import send
from lightning_llm.runtime.batch_info import BatchInfo, info_of
from lightning_llm.runtime.checkpoint_state import STATE_KEY, is_plain
from lightning_llm.tasks.grpo.data import RolloutSize
from lightning_llm.tasks.grpo.generator import RolloutGenerator, idle_rollout, prompts_of
from lightning_llm.tasks.grpo.loss import PolicyLoss, RatioLevel, Reduction, RewardScale
from lightning_llm.tasks.grpo.rollouts import Rollout, RolloutStore, completion_batch


class GRPOModule(TaskModule):
    """Samples a group of completions for each prompt, and raises the likelihood of those that beat their group.

    Dropout is off. Validation only samples and scores, and its `loss` is minus the mean reward.
    The default `learning_rate` is 1e-6, or 1e-5 with `lora`.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter.
        reward_funcs: Functions or their import paths. Each gets `prompts`, `completions`, `completion_ids` and a list
            for each of the records' other fields, and returns a number, or None, for each completion.
        reward_weights: One for each function. Default: all 1.
        num_generations: Completions for each prompt.
        max_completion_length: The longest completion, in tokens.
        num_iterations: Optimiser steps on each rollout.
        generation_batch_size: How many completions a device samples at once, from as many of a step's micro-batches
            as that takes, and at least from one. More are faster, and need more memory for their cache.
        temperature: Of sampling, and of the log-probabilities in the loss.
        top_p: Sample only from the likeliest tokens that together have this probability.
        top_k: Sample only from this many of the likeliest tokens. 0 is off.
        loss_type: The mean is over the step's tokens (`dapo`), over each completion and then over those (`grpo`), or
            over completions as if each had `max_completion_length` tokens (`dr_grpo`).
        importance_sampling_level: A ratio for each `token` (GRPO), or one for the whole `sequence` (GSPO).
        epsilon: The ratio is clipped at 1 - `epsilon`, and at 1 + `epsilon_high`.
        epsilon_high: The room above 1 before the ratio is clipped. Default: `epsilon`.
        delta: A cap on the unclipped ratio.
        scale_rewards: Divide an advantage by the standard deviation of its `group`, or by `none`.
        mask_truncated_completions: Do not train on completions that never reached a stop token.
        beta: The weight of the KL from the reference. At 0 there is no reference.
        ref_model: A Hub name or a folder. Default: `model` as it is before training.
    """

    default_learning_rates = (1e-6, 1e-5)
    learns_to_chat = True
    disable_dropout = True

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        reward_funcs: Functions = None,
        reward_weights: list[float] | None = None,
        num_generations: int = 8,
        max_completion_length: int = 256,
        num_iterations: int = 1,
        generation_batch_size: int = 128,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        loss_type: Reduction = "dapo",
        importance_sampling_level: RatioLevel = "token",
        epsilon: float = 0.2,
        epsilon_high: float | None = None,
        delta: float | None = None,
        scale_rewards: RewardScale = "group",
        mask_truncated_completions: bool = False,
        beta: float = 0.0,
        ref_model: str | Path | None = None,
        **kwargs: Unpack[ModuleOptions],
    ) -> None:
        rewards = Rewards(reward_funcs, reward_weights)
        # Lightning deep-copies this frame's arguments, and a reward may hold a client or a model.
        reward_funcs = reward_funcs if is_plain(reward_funcs) else None
        super().__init__(model, **kwargs)
        require_positive(max_completion_length=max_completion_length, num_iterations=num_iterations)
        require_positive(generation_batch_size=generation_batch_size)
        if num_generations < 2:
            raise UserError(f"num_generations is {num_generations}, but a group needs at least 2 answers to compare.")
        if beta:
            self.use_reference(ref_model)
        elif ref_model is not None:
            raise UserError("ref_model is set, but beta is 0, which uses no reference. Raise beta, or set it to null.")
        level, clipping = importance_sampling_level, (epsilon, epsilon_high, delta)
        self._loss = PolicyLoss(max_completion_length, loss_type, level, scale_rewards, *clipping, beta)
        self._size = RolloutSize(num_generations, max_completion_length, num_iterations)
        self._rollout_sampling, self._generation_batch_size = Sampling(temperature, top_p, top_k), generation_batch_size
        self._rewards, self._mask_truncated = rewards, mask_truncated_completions
        settings = {"reward_funcs": rewards.names, "reward_weights": rewards.weights, "beta": beta}
        settings |= {"temperature": temperature, "mask_truncated_completions": mask_truncated_completions}
        self._store = RolloutStore(num_iterations, settings)
        self._generator: RolloutGenerator | None = None
        self._latest_group: list[dict[str, Any]] = []
        self._said: set[str] = set()

    @by_record
    def compute_loss(self, batch: Any) -> Sums:
        if (info := info_of(batch)) is None or "records" not in batch:
            raise UserError("GRPOModule needs batches of prompts. Give it a GRPODataModule.")
        prompts, records = prompts_of(batch), [] if info.is_trial else [orjson.loads(each) for each in batch["records"]]
        is_fresh = info.step is None or info.step.repeat == 0
        rollout = batch.get("rollout") or self._roll_out(prompts, records, info, is_fresh)
        rewards = self._rewards.total(rollout.scores)
        advantages, spreads = self._loss.compare(rewards.view(len(prompts), -1))
        sums = self._rollout_sums(rollout, rewards, spreads)
        sums["tokens"] = sum(map(len, prompts)) + sum(map(len, rollout.completions))
        if info.step is None:
            return ByRecord(sums | mean_of("loss", -rewards), partial(self._of_prompts, rollout))
        # Should memory run out, the batch's parts train on the same completions.
        batch["rollout"], part = rollout, batch.get("part", slice(0, len(rollout.completions)))
        if info.micro_batch.slot == 0 and not info.is_trial:
            self._note_group(records[0]["prompt"], rollout, rewards, advantages)
        sums = dict.fromkeys(sums, 0) if part.start else sums
        sums |= self._policy_sums(prompts, rollout, advantages, part, is_fresh)
        if is_fresh and part.stop == len(rollout.completions) and not info.is_trial:
            self._store.add(info, rollout, self.trainer)
        return sums if part.start else ByRecord(sums, partial(self._of_prompts, rollout))

    def split_batch(self, batch: Any) -> list[Any]:
        """By completions, once they have been sampled."""
        if "rollout" not in batch:
            return []
        part = batch.get("part", slice(0, len(batch["rollout"].completions)))
        middle = (part.start + part.stop) // 2
        halves = (slice(part.start, middle), slice(middle, part.stop)) if middle > part.start else ()
        return [batch | {"part": half} for half in halves]

    def compute_metrics(self, totals: Mapping[str, float], prefix: str) -> dict[str, float]:
        metrics = super().compute_metrics(totals, prefix)
        for name in self._rewards.names:
            if name not in self._said and metrics[key := f"{prefix}/rewards/{name}/missing"]:
                self._said.add(name)
                say(f"{name} gave None for {metrics[key]:.0%} of the completions, which it leaves out. See {key}.")
        return metrics

    def samples(self) -> list[dict[str, Any]]:
        """Those of `sample_prompts`, and the first group of the latest step."""
        return super().samples() + self._latest_group

    def settings_for_data(self) -> dict[str, Any]:
        return {"rollout_size": self._size, "generation_batch_size": self._generation_batch_size}

    def forget_paths(self) -> None:
        super().forget_paths()
        self._generator = None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """To train on, give `reward_funcs` again: a checkpoint may not choose what is imported and called."""
        return super().load_from_checkpoint(checkpoint_path, *args, **{"reward_funcs": None} | kwargs)

    def setup(self, stage: str) -> None:
        if not self._rewards.names:
            raise UserError("reward_funcs is empty. Name a function, such as lightning_llm.numeric_answer_reward.")
        super().setup(stage)

    def configure_model(self) -> None:
        super().configure_model()
        if attached_trainer(self) is not None:
            length = self.data_info.max_length + self._size.max_completion_length
            self.require_positions(length, "max_length and max_completion_length add up to")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[STATE_KEY]["rollouts"] = self._store.state(self.trainer.global_step)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if (trainer := attached_trainer(self)) is not None and trainer.state.fn == "fit":
            self._store.load(checkpoint[STATE_KEY]["rollouts"])

    def _roll_out(self, prompts: Sequence[Tensor], records: list[Any], info: BatchInfo, is_fresh: bool) -> Rollout:
        if is_fresh:
            if self._generator is None:
                self._generator = RolloutGenerator(self, self._size, self._rollout_sampling, self._rewards)
            return self._generator.roll_out(prompts, records, info)
        count = len(prompts) * self._size.num_generations
        return idle_rollout(count, self._rewards) if info.micro_batch.is_filler else self._store.of(info, count)

    def _policy_sums(
        self, prompts: Sequence[Tensor], rollout: Rollout, advantages: Tensor, part: slice, is_fresh: bool
    ) -> Sums:
        """Of a `part` of the completions. Parts come in their order."""
        lengths = torch.tensor([len(ids) for ids in rollout.completions])
        lengths = lengths * torch.tensor(rollout.stopped) if self._mask_truncated else lengths
        # Without a KL or a balancing loss, a completion with no advantage has no gradient, and is not computed.
        needs_all = bool(self._loss.beta or self.packed.path().route.balanced)
        chosen = ((lengths > 0) & ((advantages != 0) | needs_all)).nonzero()[:, 0]
        own = slice(*(int(lengths[chosen[chosen < edge]].sum()) for edge in (part.start, part.stop)))
        chosen = chosen[(chosen >= part.start) & (chosen < part.stop)]
        batch, advantages = completion_batch(prompts, rollout.completions, chosen.tolist()), advantages[chosen]
        mask = torch.arange(int(lengths.max())) < lengths[chosen, None]
        in_mask, temperature = send(mask.flatten().nonzero().flatten(), self.device), self._rollout_sampling.temperature

        def padded(values: Tensor) -> Tensor:
            values = send(values, self.device)
            return values.new_zeros(mask.numel()).index_copy(0, in_mask, values).view(mask.shape)

        if is_fresh and self._loss.beta:
            reference: Tensor | None = self.reference.log_probs(batch, temperature).of_labels
        else:
            reference = None if rollout.reference is None else rollout.reference[own]
        slopes = self._loss.first_slopes(advantages, mask) if is_fresh else None
        policy = self.packed.log_probs(batch, temperature, slopes=None if slopes is None else slopes[mask]).of_labels
        old = policy.detach() if is_fresh or rollout.old is None else rollout.old[own]
        if is_fresh and not self._store.has(rollout):
            rollout.keep(own.start, old, reference)
        anchor = None if reference is None else padded(reference)
        on_device = send(advantages, self.device), send(mask, self.device)
        terms = self._loss(padded(policy), padded(old), anchor, *on_device)
        tokens = int((lengths := lengths[part]).sum())
        ratios = len(lengths) if self._loss.importance_sampling_level == "sequence" else tokens
        sums: Sums = {"loss": terms.loss, "targets": self._loss.targets(lengths)}
        sums |= mean_of("clip_ratio", terms.clipped, ratios)
        return sums | (mean_of("kl", terms.kl, tokens) if self._loss.beta else {})

    def _rollout_sums(self, rollout: Rollout, rewards: Tensor, spreads: Tensor) -> Sums:
        of_each = {
            "reward": rewards,
            "reward_std": spreads,
            "frac_reward_zero_std": spreads == 0,
            "completions/mean_length": torch.tensor([len(ids) for ids in rollout.completions]),
            "completions/clipped_ratio": ~torch.tensor(rollout.stopped),
        }
        for name, scores in zip(self._rewards.names, rollout.scores.T, strict=True):
            of_each |= {f"rewards/{name}/mean": scores, f"rewards/{name}/missing": scores.isnan()}
        return {key: total for name, values in of_each.items() for key, total in mean_of(name, values).items()}

    def _of_prompts(self, rollout: Rollout) -> dict[str, Tensor]:
        """The means over each prompt's completions. The policy's loss would be about zero for any group."""
        scores = torch.cat([self._rewards.total(rollout.scores)[:, None], rollout.scores], 1)
        reward, *others = scores.view(-1, self._size.num_generations, scores.shape[1]).nanmean(1).T
        by_function = {f"rewards/{name}": values for name, values in zip(self._rewards.names, others, strict=True)}
        return {"reward": reward, "loss": -reward, **by_function}

    def _note_group(self, prompt: Any, rollout: Rollout, rewards: Tensor, advantages: Tensor) -> None:
        group = zip(rollout.completions[: self._size.num_generations], rewards, advantages, strict=False)
        self._latest_group = [
            {
                "prompt": prompt,
                "completion": self.tokenizer.decode(ids),
                "reward": None if reward.isnan() else float(reward),
                "advantage": round(float(advantage), 4),
            }
            for ids, reward, advantage in group
        ]
