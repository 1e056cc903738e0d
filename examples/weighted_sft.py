"""SFT in which each record has a `weight`."""

from lightning_llm import SFTDataModule, SFTModule


class WeightedData(SFTDataModule):
    def encode(self, record):
        return super().encode(record) | {"weight": float(record["weight"])}


class WeightedSFT(SFTModule):
    def compute_loss(self, batch):
        return {"loss": self.packed.loss(batch, weights=batch["weight"])}
