"""The frozen model that a policy is measured against, or that a student learns from."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning import LightningModule
from torch import Tensor
from transformers import PreTrainedModel

from lightning_llm.console import say
from lightning_llm.core.module.causal import CausalModule
from lightning_llm.demos.models import with_demo_model
from lightning_llm.errors import UserError
from lightning_llm.modeling import lockstep
from lightning_llm.modeling.loading.lora import base_of, snapshot
from lightning_llm.modeling.loading.pretrained import position_limit
from lightning_llm.modeling.loading.source import ModelSource, export_in, fingerprint
from lightning_llm.modeling.packed.causal import CausalLM
from lightning_llm.modeling.packed.segments import Row
from lightning_llm.modeling.state import exact_frequencies
from lightning_llm.runtime.checkpoint_state import STATE_KEY, require_same_settings
from lightning_llm.tasks.grpo.data import GRPODataModule


class Reference:
    """It is no `nn.Module`, which keeps it out of checkpoints, optimisers and DDP."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        model.requires_grad_(False).eval()
        self.fingerprint = fingerprint(list(model.parameters()))
        self._causal: CausalLM | None = None

    def log_probs(self, row: Row, shared: Sequence[int], policy: LightningModule, temperature: float = 1.0) -> Tensor:
        """Of each label at its place in the row."""
        causal = self._beside_policy(policy)
        with torch.no_grad():
            return causal.log_probs(*row, shared, temperature).of_tokens

    def predictions(self, row: Row, policy: LightningModule) -> Callable[[slice], Tensor]:
        """Its logits for the row's labels, a chunk at a time."""
        is_first = self._causal is None
        causal = self._beside_policy(policy)
        if is_first and causal.route.transform is None:
            say(f"The teacher's logits are made whole, not in chunks. {causal.fallback}")
        return causal.predictions(row)

    def _forget_paths(self) -> None:
        """As a module's, for the strategy that shards both."""
        self._causal = None

    def _beside_policy(self, policy: LightningModule) -> CausalLM:
        """In the policy's precision and on its device. Whoever shards a model has seen to both."""
        device, trainer = policy.device, policy._trainer
        if not lockstep.is_sharded(self.model) and (self._causal is None or self.model.device != device):
            # Validation may come first, and weights that are moved in its inference mode could never train.
            with torch.inference_mode(False), exact_frequencies(self.model):
                if trainer is not None:
                    trainer.precision_plugin.convert_module(self.model)
                torch.nn.Module.to(self.model, device)
            self._causal = None
        if self._causal is None:
            self._causal = CausalLM(self.model, scoring=True)
        return self._causal


class ReferenceModule(CausalModule):
    """Keeps a frozen model beside the one that trains. No checkpoint holds it: a resumed run builds it again."""

    _unfit_data: ClassVar[tuple[type, ...]] = (*CausalModule._unfit_data, GRPODataModule)
    _reference_option: ClassVar[str] = "ref_model"
    _reference_title: ClassVar[str] = "the reference model"
    _reference: Reference | None = None
    _needs_reference = False
    _reference_name: str | None = None
    _reference_kwargs: dict[str, Any] | None = None

    def configure_model(self) -> None:
        super().configure_model()
        length = self._of_data("max_length", 0)
        if self._reference is not None and length > (limit := position_limit(self._reference.model) or length):
            raise UserError(f"max_length is {length}, but {self._reference_title} has only {limit} positions.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[STATE_KEY]["reference"] = self._reference and self._reference.fingerprint

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._reference is not None and (saved := checkpoint[STATE_KEY].get("reference")):
            name = self._reference_title
            require_same_settings({name: saved}, {name: self._reference.fingerprint}, opaque=(name,))

    def _use_reference(self, name: str | Path | None, model_kwargs: dict[str, Any] | None = None) -> None:
        """From a constructor. Without a name, the reference is the model as it is before training."""
        self._needs_reference, self._reference_kwargs = True, model_kwargs
        self._reference_name = None if name is None else export_in(os.fspath(name))

    def _built_reference(self) -> Reference:
        if self._reference is None:
            self._build()
        assert self._reference is not None
        return self._reference

    def _start_as(self, seed: int) -> None:
        """If the reference is the model before training, all that was drawn for that is drawn again."""
        is_drawn = self._origin.model_config or self._origin.lora is not None
        if self._needs_reference and self._reference_name is None and is_drawn and seed != self._origin.seed:
            self._reference = None
            self._redraw(seed)
        else:
            super()._start_as(seed)

    def _start_with_rows(self, rows: list[int]) -> None:
        if self._reference_name is None:
            self._reference = None
        super()._start_with_rows(rows)

    def _on_built(self) -> None:
        super()._on_built()
        if self._needs_reference and self._reference is None:
            name = self._reference_name
            self._reference = Reference(snapshot(base_of(self.model)) if name is None else self._load_reference(name))

    def _load_reference(self, name: str) -> PreTrainedModel:
        options = self._reference_kwargs
        if options is None:
            options = {k: v for k, v in self._origin.model_kwargs.items() if k not in ("revision", "subfolder")}
        # Its seed is fixed, so that a resumed run draws the same for any weight that its files lack.
        origin = ModelSource(with_demo_model(name), model_kwargs=options)
        try:
            theirs = origin.tokenizer(str(origin.model)).get_vocab()
        except UserError as error:
            raise UserError(f"{self._reference_option}: {error}") from error
        self._require_vocabulary(name, theirs, self.tokenizer.get_vocab())
        return origin.build(self.auto_class, self.tokenizer)

    def _require_vocabulary(self, name: str, theirs: dict[str, int], ours: dict[str, int]) -> None:
        """Tokens that only the data has are added to the reference, as they were to the policy."""
        if not theirs.items() <= ours.items():
            raise UserError(f'{self._reference_option} "{name}" has another vocabulary than the data\'s tokenizer.')
