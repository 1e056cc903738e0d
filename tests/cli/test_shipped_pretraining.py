"""The shipped pretraining config, on its own text and on real corpora and weights."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_llm import PretrainDataModule, PretrainModule
from lightning_llm.cli.init import shipped_configs
from tests.harness.launch import succeed
from tests.harness.promises import metrics
from tests.harness.tiny import trainer, write_jsonl

pytestmark = pytest.mark.slow
DISTILGPT2 = "distilbert/distilgpt2"


def validation_losses(run, *overrides):
    config = shipped_configs() / "pretrain.yaml"
    succeed(["fit", f"--config={config}", f"--trainer.default_root_dir={run}", *overrides], timeout=900)
    return [row["val/loss"] for row in metrics(run) if "val/loss" in row]


@pytest.mark.acceptance
@pytest.mark.parametrize(("steps", "reach"), [(60, 3.2), (None, 2.2)])
def test_it_learns_the_demo_text_and_leaves_a_model_that_transformers_loads(tmp_path, steps, reach):
    losses = validation_losses(tmp_path, *([f"--trainer.max_steps={steps}", "--validate_every=20"] if steps else []))
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < reach
    assert json.loads((tmp_path / "samples.jsonl").read_bytes().splitlines()[-1])["completion"]
    ids = AutoTokenizer.from_pretrained(tmp_path / "model")("Return the value of the object.", return_tensors="pt")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model")(**ids, labels=ids.input_ids).loss < reach + 0.3


@pytest.mark.acceptance
def test_it_trains_on_real_text_with_the_smollm2_tokenizer(tmp_path, real_data):
    data = [f"--data.train={real_data / 'text/en'}", "--data.tokenizer=HuggingFaceTB/SmolLM2-135M", "--data.val_size=3"]
    first, last = validation_losses(tmp_path, *data, "--trainer.max_steps=8", "--validate_every=4")
    assert last < first < 10.8
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.vocab_size == 49152


@pytest.mark.acceptance
def test_it_continues_from_distilgpt2(tmp_path, real_data):
    model = [f"--model.model={DISTILGPT2}", "--model.model_config=null", "--model.learning_rate=5e-5"]
    data = [f"--data.train={real_data / 'text/en/books-00.jsonl'}", "--data.val_size=2", "--data.batch_tokens=256"]
    first, last = validation_losses(tmp_path, *model, *data, "--trainer.max_steps=4", "--validate_every=2")
    assert last < first < 5


def test_the_validation_loss_of_distilgpt2_is_that_of_a_plain_loop(tmp_path, real_data):
    texts = [
        json.loads(line)["text"][:2500] for line in (real_data / "text/en/books-00.jsonl").read_bytes().splitlines()[:5]
    ]
    data = PretrainDataModule(val=write_jsonl(tmp_path / "a.jsonl", texts), max_length=256, isolate_documents=False)
    (ours,) = trainer(tmp_path).validate(PretrainModule(DISTILGPT2), data, verbose=False)
    tokenizer, model = AutoTokenizer.from_pretrained(DISTILGPT2), AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    blocks = []
    for text in texts:
        for piece in torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]).split(256, dim=1):
            joins = blocks and blocks[-1].numel() + piece.numel() <= 256
            blocks.append(torch.cat([blocks.pop(), piece], 1) if joins else piece)
    with torch.no_grad():
        total = sum(model(block, labels=block).loss.item() * (block.shape[1] - 1) for block in blocks)
    assert ours["val/loss"] == pytest.approx(total / sum(block.numel() - 1 for block in blocks), abs=1e-4)
