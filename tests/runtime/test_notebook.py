import nbformat
import pytest
from nbclient import NotebookClient

from lightning_llm import PretrainDataModule, PretrainModule
from tests.harness.tiny import LLAMA, check_same_weights, documents, exported, trainer, write_jsonl
from tests.tasks.chats import PLAIN_SGD, saved_model

DATA = {"tokenizer": "bytes", "max_length": 32, "batch_tokens": 64, "batches_per_step": 2}
START = f"""
import lightning as L
from lightning_llm import PretrainDataModule, PretrainModule
train = "corpus.jsonl"
module = PretrainModule("base", **{PLAIN_SGD})
"""
FIT = f"""
trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp_notebook", max_steps=2, logger=False)
trainer.fit(module, PretrainDataModule(train, **{DATA}))
"""
IN_MEMORY = """
import datasets, json
train = datasets.Dataset.from_list([json.loads(line) for line in open(train)])
"""


@pytest.mark.slow
def test_two_ranks_fit_on_a_file_and_on_a_dataset_in_one_kernel_which_then_holds_the_weights(tmp_path, monkeypatch):
    """The model is large enough for the kernel to start its own threads when it takes the weights back."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    base = saved_model(tmp_path / "base", LLAMA | {"hidden_size": 256, "initializer_range": 0.02})
    corpus = write_jsonl(tmp_path / "corpus.jsonl", documents(20))
    cells = [nbformat.v4.new_code_cell(code) for code in (START, FIT, IN_MEMORY, FIT, "module.export('kernels')")]
    NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=100).execute(cwd=tmp_path)
    module = PretrainModule(base, **PLAIN_SGD)
    for _ in range(2):
        trainer(tmp_path, max_steps=2).fit(module, PretrainDataModule(corpus, **DATA))
    module.export(tmp_path / "alone")
    check_same_weights(exported(tmp_path / "kernels"), exported(tmp_path / "alone"))
