"""The fast path of a masked language model."""

from lightning_llm.modeling.packed.model import PackedModel


class MaskedLM(PackedModel):
    """Each position sees its whole sequence, or its window of it, and predicts its own label."""

    causal = False
