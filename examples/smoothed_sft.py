"""SFT with label smoothing."""

from lightning_llm import SFTModule


class SmoothedSFT(SFTModule):
    def __init__(self, model=None, *, label_smoothing: float = 0.1, **kwargs):
        super().__init__(model, **kwargs)
        self.label_smoothing = label_smoothing

    def compute_loss(self, batch):
        return {"loss": self.packed.loss(batch, label_smoothing=self.label_smoothing)}
