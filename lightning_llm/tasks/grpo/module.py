"""Reinforcement learning from reward functions: GRPO, and GSPO."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import orjson
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.console import say
from lightning_llm.core.module.causal import Sums, default_rate
from lightning_llm.core.module.metrics import mean_of
from lightning_llm.core.module.reference import ReferenceModule
from lightning_llm.data.dataset import IGNORE
from lightning_llm.errors import UserError, require_positive
from lightning_llm.modeling.generation.completions import Prompts, Sampler
from lightning_llm.modeling.generation.sampling import Sampling
from lightning_llm.modeling.loading.lora import base_of
from lightning_llm.modeling.loading.pretrained import position_limit
from lightning_llm.modeling.loading.vocabulary import stop_tokens, vocabulary_size
from lightning_llm.modeling.packed.segments import row_of
from lightning_llm.modeling.transfer import send
from lightning_llm.runtime.batch_info import BatchInfo, info_of
from lightning_llm.runtime.checkpoint_state import STATE_KEY, is_plain
from lightning_llm.tasks.grpo.data import RolloutSize
from lightning_llm.tasks.grpo.loss import PolicyLoss, RatioLevel, Reduction, RewardScale
from lightning_llm.tasks.grpo.rollouts import Rollout, RolloutStore, shared_row
from lightning_llm.tasks.grpo.scoring import Rewards
from lightning_llm.text.chat.prompts import Transcriber
from lightning_llm.text.chat.template import ChatTemplate


class GRPOModule(ReferenceModule):
    """Samples a group of completions for each prompt, and raises the likelihood of those that beat their group.

    Dropout is off. Validation only samples and scores, and its `loss` is minus the mean reward.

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
        learning_rate: The peak rate. Default with the default optimiser: 1e-6, or 1e-5 with `lora`.
    """

    _chats = True
    _unfit_data = ()

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        *,
        reward_funcs: str | list[str | Callable[..., Any]] | Callable[..., Any] | None = None,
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
        learning_rate: float | None = None,
        **kwargs: Any,
    ) -> None:
        learning_rate = default_rate(learning_rate, kwargs, full=1e-6, lora=1e-5)
        rewards = Rewards(reward_funcs, reward_weights)
        require_positive(max_completion_length=max_completion_length, num_iterations=num_iterations)
        require_positive(generation_batch_size=generation_batch_size)
        if num_generations < 2:
            raise UserError(f"num_generations is {num_generations}, but a group needs at least 2 answers to compare.")
        if ref_model is not None and not beta:
            raise UserError("ref_model is set, but beta is 0, which uses no reference. Raise beta, or set it to null.")
        sampling = Sampling(temperature, top_p, top_k)
        level, clipping = importance_sampling_level, (epsilon, epsilon_high, delta)
        loss = PolicyLoss(max_completion_length, loss_type, level, scale_rewards, *clipping, beta)
        # Lightning deep-copies this frame's arguments, and a reward may hold a client or a model.
        reward_funcs = reward_funcs if is_plain(reward_funcs) else None
        super().__init__(model, learning_rate=learning_rate, **kwargs)
        self._rollout_size = RolloutSize(num_generations, max_completion_length, num_iterations)
        self._generation_batch_size = generation_batch_size
        self._sampled: dict[Hashable, list[list[int]]] = {}
        self._rollout_sampling, self._loss = sampling, loss
        self._rewards, self._mask_truncated = rewards, mask_truncated_completions
        if beta:
            self._use_reference(ref_model)
        settings = {"reward_funcs": rewards.names, "reward_weights": rewards.weights, "beta": beta}
        settings |= {"temperature": temperature, "mask_truncated_completions": mask_truncated_completions}
        self._store = RolloutStore(num_iterations, settings)
        self._sampler: Sampler | None = None
        self._latest_group: list[dict[str, Any]] = []
        self._said: set[str] = set()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """To train on, give `reward_funcs` again: a checkpoint may not choose what is imported and called."""
        return super().load_from_checkpoint(checkpoint_path, *args, **{"reward_funcs": None} | kwargs)

    def setup(self, stage: str) -> None:
        if not self._rewards.names:
            raise UserError("reward_funcs is empty. Name a function, such as lightning_llm.numeric_answer_reward.")
        super().setup(stage)

    def compute_loss(self, batch: Any) -> Mapping[str, Tensor | float]:
        if (slot := info_of(batch)) is None or "records" not in batch:
            raise UserError("GRPOModule needs batches of prompts. Give it a GRPODataModule.")
        prompts, records = _prompts_of(batch), [orjson.loads(record) for record in batch["records"]]
        is_fresh = slot.step is None or slot.step.repeat == 0
        if is_fresh:
            rollout = self._roll_out(prompts, records, slot)
        else:
            rollout = self._idle_rollout(len(prompts)) if slot.micro_batch.is_filler else self._store.of(slot)
        rewards = self._rewards.total(rollout.scores)
        advantages, spreads = self._loss.compare(rewards.view(len(prompts), -1))
        sums = self._rollout_sums(rollout, rewards, spreads)
        sums["tokens"] = sum(map(len, prompts)) + sum(map(len, rollout.completions))
        if slot.step is None:
            return sums | mean_of("loss", -rewards)
        if slot.micro_batch.slot == 0:
            self._note_group(records[0]["prompt"], rollout, rewards, advantages)
        sums |= self._policy_sums(prompts, rollout, advantages, is_fresh)
        if is_fresh:
            self._store.add(slot, rollout, self.trainer)
        return sums

    def samples(self) -> list[dict[str, Any]]:
        """Those of `sample_prompts`, and the first group of the latest step."""
        return super().samples() + self._latest_group

    def configure_model(self) -> None:
        super().configure_model()
        prompt = self._of_data("max_length", 0)
        length = prompt + self._rollout_size.max_completion_length
        models = [base_of(self.model), *([self._reference.model] if self._reference else [])] if self._trainer else []
        for model in models:
            if length > (limit := position_limit(model) or length):
                raise UserError(
                    f"max_length and max_completion_length add up to {length}, but {type(model).__name__} has only "
                    f"{limit} positions. Lower one of them."
                )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[STATE_KEY]["rollouts"] = self._store.state(self.trainer.global_step)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._trainer is not None and self.trainer.state.fn == "fit":
            self._store.load(checkpoint[STATE_KEY].get("rollouts"))

    def _forget_paths(self) -> None:
        super()._forget_paths()
        self._sampler = None

    def _roll_out(self, prompts: Sequence[Tensor], records: list[dict[str, Any]], slot: BatchInfo) -> Rollout:
        sampler, size = self._probed_sampler(), self._rollout_size
        own = [] if slot.micro_batch.is_filler else [Prompts(prompts, slot.micro_batch.seed)]
        if slot.ahead is not None or (own and _key(*own) not in self._sampled):
            later = [(batch, batch["batch_info"].micro_batch) for batch in slot.ahead or ()]
            wanted = own + [Prompts(_prompts_of(batch), job.seed) for batch, job in later if not job.is_filler]
            sampled = sampler.sample(wanted, size.num_generations, size.max_completion_length)
            self._sampled = dict(zip(map(_key, wanted), sampled, strict=True))
        if not own:
            return self._idle_rollout(len(prompts))
        completions = self._sampled.pop(_key(*own))
        stopped = [ids[-1] in sampler.stops for ids in completions]
        texts = [self._transcribe(ids[:-1] if ended else ids) for ids, ended in zip(completions, stopped, strict=True)]
        records = [record for record in records for _ in range(size.num_generations)]
        progress = {"global_step": self.global_step, "max_steps": self.trainer.max_steps, "epoch": self.current_epoch}
        arguments = {
            "prompts": [record["prompt"] for record in records],
            "completions": [
                text if isinstance(record["prompt"], str) else [{"role": "assistant", "content": text}]
                for record, text in zip(records, texts, strict=True)
            ],
            "completion_ids": [list(ids) for ids in completions],
            "max_completion_length": size.max_completion_length,
            "trainer_state": SimpleNamespace(**progress),
        }
        scores = self._rewards.score(arguments, [record["fields"] for record in records], slot.micro_batch.places())
        return Rollout(completions, stopped, scores)

    def _idle_rollout(self, prompts: int) -> Rollout:
        count = prompts * self._rollout_size.num_generations
        return Rollout([[]] * count, [True] * count, torch.full((count, len(self._rewards.names)), math.nan).double())

    def _probed_sampler(self) -> Sampler:
        if self._sampler is None:
            model, tokenizer = base_of(self.model), self.tokenizer
            ends = ChatTemplate(tokenizer, self._template_options()).end_ids() if tokenizer.chat_template else []
            stops, causal = [*stop_tokens(model, tokenizer), *ends], self._fast_path(scoring=True)
            self._sampler = Sampler(causal, self._rollout_sampling, stops, vocabulary_size(tokenizer))
            self._transcribe = Transcriber(tokenizer)
            if self._sampler.fallback:
                say(self._sampler.fallback)
        return self._sampler

    def _policy_sums(self, prompts: Sequence[Tensor], rollout: Rollout, advantages: Tensor, is_fresh: bool) -> Sums:
        causal, temperature = self._fast_path(scoring=True), self._rollout_sampling.temperature
        lengths = torch.tensor([len(ids) for ids in rollout.completions])
        lengths = lengths * torch.tensor(rollout.stopped) if self._mask_truncated else lengths
        # Without a KL or a balancing loss, a completion with no advantage has no gradient, and is not computed.
        chosen = ((lengths > 0) & ((advantages != 0) | bool(self._loss.beta or causal.route.balanced))).nonzero()[:, 0]
        row, shared = shared_row(prompts, rollout.completions, chosen.tolist())
        is_label, advantages = row[2][0] != IGNORE, advantages[chosen]
        mask = torch.arange(int(lengths.max())) < lengths[chosen, None]
        in_row, in_mask = (send(flags.flatten().nonzero().flatten(), self.device) for flags in (is_label, mask))

        def padded(values: Tensor) -> Tensor:
            values = send(values, self.device)
            return values.new_zeros(mask.numel()).index_copy(0, in_mask, values).view(mask.shape)

        if is_fresh and self._loss.beta:
            rollout.reference = self._built_reference().log_probs(row, shared, self, temperature)[in_row]
        slopes = self._loss.first_slopes(advantages, mask) if is_fresh else None
        if slopes is not None:
            slopes = slopes.new_zeros(is_label.shape).masked_scatter(is_label, slopes[mask])
        of_tokens, aux = causal.log_probs(*row, shared, temperature, slopes)
        policy = of_tokens.index_select(0, in_row)
        if rollout.old is None:
            rollout.old = policy.detach()
        anchor = None if rollout.reference is None else padded(rollout.reference)
        on_device = send(advantages, self.device), send(mask, self.device)
        terms = self._loss(padded(policy), padded(rollout.old), anchor, *on_device)
        tokens = int(lengths.sum())
        ratios = len(lengths) if self._loss.importance_sampling_level == "sequence" else tokens
        sums: Sums = {"loss": terms.loss, "targets": self._loss.targets(lengths)}
        sums |= mean_of("clip_ratio", terms.clipped, ratios) | (
            mean_of("kl", terms.kl, tokens) if self._loss.beta else {}
        )
        return self._with_balancing(sums, aux)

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

    def _metrics(self, totals: Mapping[str, float], prefix: str) -> dict[str, float]:
        metrics = super()._metrics(totals, prefix)
        for name in self._rewards.names:
            if name not in self._said and metrics[key := f"{prefix}/rewards/{name}/missing"]:
                self._said.add(name)
                say(f"{name} gave None for {metrics[key]:.0%} of the completions, which it leaves out. See {key}.")
        return metrics

    def _note_group(self, prompt: Any, rollout: Rollout, rewards: Tensor, advantages: Tensor) -> None:
        group = zip(rollout.completions[: self._rollout_size.num_generations], rewards, advantages, strict=False)
        self._latest_group = [
            {
                "prompt": prompt,
                "completion": self.tokenizer.decode(ids),
                "reward": None if reward.isnan() else float(reward),
                "advantage": round(float(advantage), 4),
            }
            for ids, reward, advantage in group
        ]


def _prompts_of(batch: Any) -> Sequence[Tensor]:
    ids, _, _, lengths = row_of(batch)
    prompts: Sequence[Tensor] = ids[0].split(lengths)
    return prompts


def _key(prompts: Prompts) -> Hashable:
    """A hook may change a batch after its completions were sampled ahead, and it must not get those."""
    return prompts.seed, *(ids.numpy().tobytes() for ids in prompts.ids)
