"""A task as the manual has a user write it."""

from lightning_llm import TaskDataModule, TaskModule


class Openings(TaskDataModule):
    def __init__(self, train=None, *, characters: int = 64, **kwargs):
        super().__init__(train, **kwargs)
        self.characters = characters

    def encode(self, record):
        ids = self.tokenizer.encode(record["text"][: self.characters])
        return {"input_ids": ids, "labels": ids}


class Language(TaskModule):
    def compute_loss(self, batch):
        row = {key: batch[key] for key in ("input_ids", "position_ids", "labels")}
        return {"loss": self.model(**row, use_cache=False, num_items_in_batch=1).loss}
