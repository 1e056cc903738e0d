"""Training on groups of sampled completions."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import orjson
from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.compat.jsonargparse import Unpack
from lightning_llm.compat.lightning import attached_trainer
from lightning_llm.console import say
from lightning_llm.core.module.distillation import use_teacher
from lightning_llm.core.module.metrics import ByRecord, Sums, by_record, mean_of
from lightning_llm.core.module.rewards import Functions, Rewards
from lightning_llm.core.module.task import TaskModule
from lightning_llm.core.module.tools import Toolbox, Tools
from lightning_llm.core.options import ModuleOptions
from lightning_llm.data.secrets import without_secrets
from lightning_llm.data.sizes import parse_size
from lightning_llm.errors import UserError, require_not_negative, require_positive
from lightning_llm.modeling.generation.completions import Budget
from lightning_llm.modeling.generation.sampling import Sampling
from lightning_llm.runtime.batch_info import BatchInfo, info_of
from lightning_llm.runtime.checkpoint_state import STATE_KEY, is_plain
from lightning_llm.tasks.grpo.data import RolloutSize
from lightning_llm.tasks.grpo.generator import RolloutGenerator, RolloutOptions, idle_rollout, prompts_of
from lightning_llm.tasks.grpo.loss import PolicyLoss, RatioLevel, Reduction, RewardScale
from lightning_llm.tasks.grpo.metrics import of_prompts, rollout_sums, sample_rows
from lightning_llm.tasks.grpo.objective import Objective
from lightning_llm.tasks.grpo.rollouts import Rollout, RolloutStore


class GRPOModule(TaskModule):
    """Samples a group of completions for each prompt, and raises the likelihood of those that beat their group.

    Dropout is off. Validation only samples and scores, and its `loss` is minus the mean reward.
    With a `teacher` the model also learns, or without rewards only learns, what that would say in its own completions.
    The default `learning_rate` is 1e-6, or 1e-5 with `lora`.

    Args:
        model: A Hub name, a folder or a model object to start from. It may be a LoRA adapter.
        reward_funcs: Functions or their import paths. Each gets `prompts`, `completions`, `completion_ids` and a list
            for each of the records' other fields, and returns a number, or None, for each completion.
            A folder or a Hub name stands for a reward model, which scores with its own tokenizer.
        reward_weights: One for each function. Default: all 1.
        reward_model_kwargs: As `model_kwargs`, for the reward models.
        tools: Functions or their import paths, with type hints and docstrings, that the model may call.
        max_tool_calling_iterations: The most rounds of calls in a completion. Default: as many as fit into it.
        tool_timeout: The seconds after which a call is ended, and the model gets an error as its result.
        tool_workers: How many calls a rank runs at once, each in a process of its own.
        num_generations: Completions for each prompt.
        max_completion_length: The longest completion, in tokens, with the results of tools.
        num_iterations: Optimiser steps on each rollout.
        generation_batch_size: How many completions a device samples at once, from all its prompts of a step. A
            waiting group takes the place of completions that have stopped. More are faster, and need more memory.
        generation_memory: The most memory for their cache, such as `8GB`. Fewer are sampled at once if need be.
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
        teacher: A Hub name or a folder: a frozen model with the same vocabulary, for on-policy distillation.
        teacher_kwargs: As `model_kwargs`, for the teacher. Default: `model_kwargs` without `revision`.
        distillation_weight: The weight of KL(model || teacher), which is taken at each sampled token.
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
        reward_model_kwargs: dict[str, Any] | None = None,
        tools: Tools = None,
        max_tool_calling_iterations: int | None = None,
        tool_timeout: float = 30.0,
        tool_workers: int = 8,
        num_generations: int = 8,
        max_completion_length: int = 256,
        num_iterations: int = 1,
        generation_batch_size: int = 128,
        generation_memory: int | str | None = None,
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
        teacher: str | Path | None = None,
        teacher_kwargs: dict[str, Any] | None = None,
        distillation_weight: float = 1.0,
        **kwargs: Unpack[ModuleOptions],
    ) -> None:
        rewards = Rewards(reward_funcs, reward_weights, model_kwargs=reward_model_kwargs)
        toolbox = Toolbox(tools, tool_timeout, tool_workers)
        # Lightning deep-copies this frame's arguments, and a function may hold a client or a model.
        reward_funcs, tools = reward_funcs if is_plain(reward_funcs) else None, tools if is_plain(tools) else None
        reward_model_kwargs = reward_model_kwargs and without_secrets(reward_model_kwargs)
        super().__init__(model, **kwargs)
        require_positive(max_completion_length=max_completion_length, num_iterations=num_iterations)
        require_positive(generation_batch_size=generation_batch_size, num_generations=num_generations)
        require_positive(max_tool_calling_iterations=max_tool_calling_iterations)
        require_not_negative(distillation_weight=distillation_weight)
        if num_generations < 2 and (rewards.names or teacher is None):
            raise UserError(f"num_generations is {num_generations}, but a group needs at least 2 answers to compare.")
        self._has_teacher = self._use_frozen_model(beta, ref_model, teacher, teacher_kwargs)
        level, clipping = importance_sampling_level, (epsilon, epsilon_high, delta)
        loss = PolicyLoss(max_completion_length, loss_type, level, scale_rewards, *clipping, beta)
        taught = distillation_weight if self._has_teacher else None
        self._objective = Objective(self.packed, self.reference, loss, temperature, mask_truncated_completions, taught)
        self._size, self._rewards = RolloutSize(num_generations, max_completion_length, num_iterations), rewards
        memory = None if generation_memory is None else parse_size("generation_memory", generation_memory)
        sampling, budget = Sampling(temperature, top_p, top_k), Budget(generation_batch_size, memory)
        self._options = RolloutOptions(self._size, sampling, budget, rewards, toolbox, max_tool_calling_iterations)
        settings = {"reward_funcs": rewards.names, "reward_weights": rewards.weights, "beta": beta}
        settings |= {"temperature": temperature, "mask_truncated_completions": mask_truncated_completions}
        self._store = RolloutStore(num_iterations, settings | {"teacher": self._has_teacher})
        self._generator: RolloutGenerator | None = None
        self._latest_group: list[dict[str, Any]] = []
        self._said: set[str] = set()

    @by_record
    def compute_loss(self, batch: Any) -> Sums:
        if (info := info_of(batch)) is None or "records" not in batch:
            raise UserError("GRPOModule needs batches of prompts. Give it a GRPODataModule.")
        prompts, records = prompts_of(batch), [] if info.is_trial else [orjson.loads(each) for each in batch["records"]]
        is_fresh, copies = info.step is None or info.step.repeat == 0, self._size.num_generations
        rollout = batch.get("rollout") or self._roll_out(prompts, records, info, is_fresh)
        rewards = self._rewards.total(rollout.scores)
        groups = self._objective.loss.compare(rewards.view(len(prompts), -1))
        sums = rollout_sums(rollout, self._rewards, groups, bool(self._options.tools.names))
        sums["tokens"] = sum(map(len, prompts)) + sum(map(len, rollout.completions))
        by_prompt = partial(of_prompts, rollout, self._rewards, copies)
        if info.step is None:
            return self._judged(prompts, rollout, ByRecord(sums, by_prompt))
        # Should memory run out, the batch's parts train on the same completions.
        batch["rollout"], part = rollout, batch.get("part", slice(0, len(rollout.completions)))
        if info.micro_batch.slot == 0 and not info.is_trial:
            first = records[0]["prompt"], rollout.completions[:copies]
            self._latest_group = sample_rows(*first, rewards, groups, self.tokenizer.decode)
        sums, keeps = dict.fromkeys(sums, 0) if part.start else sums, is_fresh and not self._store.has(rollout)
        sums |= self._objective.sums(prompts, rollout, groups.advantages, part, is_fresh, keeps)
        if is_fresh and part.stop == len(rollout.completions) and not info.is_trial:
            self._store.add(info, rollout, self.trainer)
        return sums if part.start or not self._rewards.names else ByRecord(sums, by_prompt)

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
        settings = {"rollout_size": self._size, "generation_batch_size": self._options.budget.rows}
        return settings | {"tools": self._options.tools.schemas}

    def forget_paths(self) -> None:
        super().forget_paths()
        self._generator = None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """To train on, give `reward_funcs` and `tools` again: a checkpoint may not choose what is called."""
        unset = dict.fromkeys(["reward_funcs", "reward_model_kwargs", "tools"])
        return super().load_from_checkpoint(checkpoint_path, *args, **unset | kwargs)

    def setup(self, stage: str) -> None:
        if not self._rewards.names and not self._has_teacher:
            raise UserError("reward_funcs is empty. Name a function, such as lightning_llm.numeric_answer_reward.")
        super().setup(stage)

    def teardown(self, stage: str) -> None:
        """The tools' processes end with the generator."""
        super().teardown(stage)
        self._generator = None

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

    def _use_frozen_model(
        self, beta: float, ref_model: str | Path | None, teacher: str | Path | None, kwargs: dict[str, Any] | None
    ) -> bool:
        """Whether it is a teacher."""
        if beta and teacher is not None:
            raise UserError("Both teacher and beta are set, but a teacher replaces the reference. Set beta to 0.")
        if beta:
            self.use_reference(ref_model)
        elif ref_model is not None:
            raise UserError("ref_model is set, but beta is 0, which uses no reference. Raise beta, or set it to null.")
        return bool(use_teacher(self, teacher, kwargs, 1.0, 1.0))

    def _roll_out(self, prompts: Sequence[Tensor], records: list[Any], info: BatchInfo, is_fresh: bool) -> Rollout:
        if is_fresh:
            if self._generator is None:
                self._generator = RolloutGenerator(self, self._options)
            return self._generator.roll_out(prompts, records, info)
        count = len(prompts) * self._size.num_generations
        return idle_rollout(count, self._rewards) if info.micro_batch.is_filler else self._store.of(info, count)

    def _judged(self, prompts: Sequence[Tensor], rollout: Rollout, sums: ByRecord) -> ByRecord:
        """The loss is minus the reward, or without rewards the KL from the teacher."""
        taught = self._objective.divergence(prompts, rollout) if self._has_teacher else ByRecord({}, dict)
        if not self._rewards.names:
            return ByRecord(sums | taught, taught.of_records)
        return ByRecord(sums | taught | mean_of("loss", -self._rewards.total(rollout.scores)), sums.of_records)
