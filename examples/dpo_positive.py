"""DPO-Positive, on the pairs of `DPODataModule`: DPO with a penalty when the chosen answer becomes less likely."""

from torch.nn.functional import logsigmoid

from lightning_llm import TaskModule


class DPOPositive(TaskModule):
    def __init__(self, model=None, *, beta: float = 0.3, penalty: float = 5.0, **kwargs):
        super().__init__(model, **kwargs)
        self.beta, self.penalty = beta, penalty
        self.use_reference()

    def compute_loss(self, batch):
        reference = self.reference.log_probs(batch).of_sequences
        policy = self.packed.log_probs(batch).of_sequences
        chosen, rejected = (policy - reference).view(-1, 2).unbind(1)
        margins = chosen - rejected - self.penalty * (-chosen).relu()
        return {"loss": -logsigmoid(self.beta * margins).sum(), "accuracy": (chosen > rejected).sum()}
