"""The frozen model that a policy is measured against, or that a student learns from."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_llm.demos.models import with_demo_model
from lightning_llm.errors import UserError
from lightning_llm.modeling.loading.source import ModelSource, fingerprint


class FrozenModel:
    """It is no `nn.Module`, which keeps its `model` out of checkpoints, optimisers and DDP."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model.requires_grad_(False).eval()
        self.fingerprint = fingerprint(list(model.parameters()))


@dataclass(frozen=True)
class ReferenceSource:
    """Where the frozen model comes from. Without a `name`, it is the policy as it is before training."""

    name: str | None
    model_kwargs: dict[str, Any] | None
    is_teacher: bool

    @property
    def title(self) -> str:
        return "the teacher" if self.is_teacher else "the reference model"

    def load(self, policy: ModelSource, auto_class: Any, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
        options = self.model_kwargs
        if options is None:
            options = {k: v for k, v in policy.model_kwargs.items() if k not in ("revision", "subfolder")}
        # Its seed is fixed, so that a resumed run draws the same for any weight that its files lack.
        source = ModelSource(with_demo_model(self.name), model_kwargs=options, quantize=policy.quantize)
        try:
            theirs = source.tokenizer(str(source.model)).get_vocab()
        except UserError as error:
            raise UserError(f"{'teacher' if self.is_teacher else 'ref_model'}: {error}") from error
        self._require_vocabulary(theirs, tokenizer.get_vocab())
        return source.build(auto_class, tokenizer)

    def _require_vocabulary(self, theirs: dict[str, int], ours: dict[str, int]) -> None:
        """A reference gets the tokens that only the data has, as the policy does. A teacher must know them all."""
        if self.is_teacher and (different := theirs.items() ^ ours.items()):
            token, _ = min(different, key=lambda item: (item[1], item[0]))
            here, there = (vocabulary.get(token, "missing") for vocabulary in (ours, theirs))
            raise UserError(
                f'teacher "{self.name}" has another vocabulary than the data\'s tokenizer: {len(theirs):,} tokens '
                f"against {len(ours):,}, and {token!r} is {there} in the teacher's and {here} in the data's. "
                "Choose a teacher of the same family, or train a new student with the teacher's tokenizer."
            )
        if not theirs.items() <= ours.items():
            raise UserError(f'ref_model "{self.name}" has another vocabulary than the data\'s tokenizer.')
