"""Distillation against the unchunked formula, and the life of its teacher."""

import pytest
import torch
from torch.nn import functional
from torch.profiler import profile
from transformers import AutoModelForCausalLM

from lightning_llm import PretrainDataModule, PretrainModule, SFTDataModule, SFTModule, UserError
from lightning_llm.modeling.packed.chunked_loss import LogitTransform, Teaching
from lightning_llm.modeling.packed.head import chunked_logits, fused_cross_entropy
from lightning_llm.text.tokenization.tokenizer import load_tokenizer
from tests.harness.tiny import LLAMA, WITH_DROPOUT, check_same_weights, documents, ids_of, trainer, write_jsonl
from tests.tasks.chats import BYTES, PLAIN_SGD, new_model, pairs, saved_model

RECORDS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs(6)]
CAPPED = LLAMA | {"model_type": "gemma2", "num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 1.5}
UNPACKED = {"model_type": "bloom", "hidden_size": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}


def formula(student, teacher, targets, weight, temperature):
    """The summed loss and KL, from whole logits."""
    width = min(student.shape[1], teacher.shape[1])
    wanted = (teacher[:, :width] / temperature).softmax(1)
    kl = (wanted * (wanted.log() - (student / temperature).log_softmax(1)[:, :width])).sum()
    nll = functional.cross_entropy(student, targets, reduction="sum")
    return (1 - weight) * nll + weight * temperature**2 * kl, kl


@pytest.mark.parametrize(("weight", "temperature"), [(0.4, 1.0), (1.0, 3.0), (0.0, 0.5)])
@pytest.mark.parametrize(("teacher_rows", "chunk"), [(50, 7), (64, 1), (40, 100)])
def test_chunks_give_the_loss_and_gradients_of_whole_logits(weight, temperature, teacher_rows, chunk):
    torch.manual_seed(0)
    hidden, head, targets = torch.randn(23, 16, requires_grad=True), torch.nn.Linear(16, 50), torch.randint(40, (23,))
    states, their_head = torch.randn(23, 8), torch.nn.Linear(8, teacher_rows)
    ours, theirs = LogitTransform(2.0, 0.8), LogitTransform(3.0)
    teaching = Teaching(chunked_logits(states, their_head, theirs, chunk), weight, temperature)
    found = fused_cross_entropy(hidden, head, targets, ours, chunk=chunk, teaching=teaching)
    expected, kl = formula(ours(head(hidden)), theirs(their_head(states)), targets, weight, temperature)
    torch.testing.assert_close((found.total, found.kl), (expected, kl))
    inputs = (hidden, *head.parameters())
    torch.testing.assert_close(torch.autograd.grad(found.total, inputs), torch.autograd.grad(expected, inputs))


def test_neither_models_whole_logits_exist():
    rows, vocabulary = 2048, 1000
    hidden, head, plain = torch.randn(rows, 4, requires_grad=True), torch.nn.Linear(4, vocabulary), LogitTransform()
    with profile(profile_memory=True) as profiled:
        teaching = Teaching(chunked_logits(hidden, head, plain), 0.4, 2.0)
        fused_cross_entropy(
            hidden, head, torch.zeros(rows, dtype=torch.long), plain, teaching=teaching
        ).total.backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profiled.events()) <= 4 * vocabulary * rows / 8


def answer_logits(model):
    logits, targets = [], []
    for record in RECORDS:
        prompt = BYTES.encode(f"<user>{record['prompt']}</s><assistant>")
        answer = BYTES.encode(f"<answer>{record['completion']}</answer></s>")
        logits.append(model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1])
        targets += answer
    return torch.cat(logits), torch.tensor(targets)


@pytest.mark.parametrize(
    ("student", "teacher", "own_heads"),
    [(LLAMA, WITH_DROPOUT, False), (UNPACKED, CAPPED, False), (LLAMA, UNPACKED, True)],
)
def test_a_step_is_that_of_a_plain_loop(tmp_path, monkeypatch, student, teacher, own_heads):
    """The teacher's head is padded, and the step has several batches and fillers."""
    if own_heads:
        monkeypatch.setattr("lightning_llm.modeling.packed.probe._Probe._check_fused", lambda _: 1 / 0)
    frozen = new_model(teacher, seed=1).eval()
    frozen.resize_token_embeddings(300)
    frozen.save_pretrained(tmp_path / "teacher")
    BYTES.save_pretrained(tmp_path / "teacher")
    settings = {"teacher": tmp_path / "teacher", "distillation_temperature": 2.0}
    module, run = SFTModule(new_model(student), **settings, **PLAIN_SGD), trainer(tmp_path, max_steps=1)
    path = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    run.fit(module, SFTDataModule(path, max_length=128, batch_tokens=128, batches_per_step=3 if own_heads else 7))
    plain = new_model(student)
    logits, targets = answer_logits(plain)
    loss, kl = formula(logits, answer_logits(frozen)[0].detach(), targets, 0.4, 2.0)
    (loss / len(targets)).backward()
    torch.optim.SGD(plain.parameters(), lr=PLAIN_SGD["learning_rate"]).step()
    assert float(run.callback_metrics["train/loss"]) == pytest.approx(loss.item() / len(targets), rel=1e-5)
    assert float(run.callback_metrics["train/kl"]) == pytest.approx(kl.item() / len(targets), rel=1e-4)
    check_same_weights(module.model.state_dict(), plain.state_dict(), 1e-6)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_model_has_no_divergence_from_itself(tmp_path, precision):
    folder, run = saved_model(tmp_path / "base"), trainer(tmp_path, max_steps=1, precision=precision)
    data = PretrainDataModule(write_jsonl(tmp_path / "a.jsonl", documents(9)), max_length=64)
    run.fit(PretrainModule(folder, teacher=folder), data)
    logged = {name: float(value) for name, value in run.callback_metrics.items()}
    assert logged["train/kl"] == 0
    assert logged["train/loss"] == pytest.approx(0.6 * logged["train/nll_loss"])


def test_a_taught_student_ends_closer_to_its_teacher_on_held_out_text(tmp_path):
    def fit(texts, steps, **settings):
        torch.manual_seed(0)
        module = PretrainModule(**{"model_config": LLAMA, "learning_rate": 0.02} | settings)
        data = PretrainDataModule(write_jsonl(tmp_path / f"{len(texts)}.jsonl", texts), max_length=64, batch_tokens=512)
        trainer(tmp_path, max_steps=steps).fit(module, data)
        return module

    def divergence(student):
        held_out = [torch.tensor([ids_of(text)]) for text in documents(400)[-30:]]
        ours, theirs = (torch.cat([model(ids).logits[0, :-1] for ids in held_out]) for model in (student, teacher))
        return functional.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean").item()

    fit(documents(370), 80, model_config=LLAMA | {"hidden_size": 32}).export(tmp_path / "teacher")
    teacher = AutoModelForCausalLM.from_pretrained(tmp_path / "teacher")
    alone, taught = (divergence(fit(documents(30), 60, teacher=name).model) for name in (None, tmp_path / "teacher"))
    print(f"Held-out KL from the teacher: {alone:.3f} alone, {taught:.3f} taught")
    assert taught < 0.8 * alone


def test_checkpoints_hold_no_teacher_and_refuse_another(tmp_path):
    def fit(steps, checkpoint=None):
        torch.manual_seed(0)
        module = SFTModule(model_config=LLAMA, teacher=teacher, teacher_kwargs={"token": "hf_secret"}, **PLAIN_SGD)
        run = trainer(tmp_path, max_steps=steps)
        run.fit(module, SFTDataModule(path, max_length=128, batch_tokens=128), ckpt_path=checkpoint)
        run.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.state_dict()

    teacher, path = saved_model(tmp_path / "teacher", WITH_DROPOUT), write_jsonl(tmp_path / "a.jsonl", RECORDS)
    unbroken, _ = fit(4), fit(2)
    assert torch.load(tmp_path / "2.ckpt")["state_dict"].keys() == {f"model.{key}" for key in new_model().state_dict()}
    assert b"hf_secret" not in (tmp_path / "2.ckpt").read_bytes()
    check_same_weights(fit(4, tmp_path / "2.ckpt"), unbroken)
    saved_model(tmp_path / "teacher", WITH_DROPOUT, seed=5)
    with pytest.raises(UserError, match="the teacher has changed"):
        fit(4, tmp_path / "2.ckpt")


def test_a_teacher_that_does_not_fit_the_data_is_refused(tmp_path):
    def fit(teacher, tokenizer=BYTES, max_length=128):
        data = SFTDataModule(write_jsonl(tmp_path / "a.jsonl", RECORDS), tokenizer=tokenizer, max_length=max_length)
        trainer(tmp_path, max_steps=1).fit(SFTModule(model_config=LLAMA, teacher=teacher), data)

    larger = load_tokenizer("bytes")
    larger.add_tokens(["<more>"])
    plain = saved_model(tmp_path / "plain", WITH_DROPOUT)
    with pytest.raises(UserError, match=r"another vocabulary.*'<more>' is 267 in the teacher's and missing in"):
        fit(saved_model(tmp_path / "larger", tokenizer=larger))
    with pytest.raises(UserError, match=r"another vocabulary.*'<more>' is missing in the teacher's"):
        fit(plain, larger)
    with pytest.raises(UserError, match="the teacher has only 128 positions"):
        fit(plain, max_length=129)
    with pytest.raises(UserError, match=r"^teacher: .*nowhere"):
        fit(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distillation_weight": 1.5}, "from 0 to 1"),
        ({"distillation_temperature": 0}, "distillation_temperature is 0"),
        ({"teacher": torch.nn.Linear(1, 1)}, "give the folder"),
        ({"model": "demo://sums"}, "The demo models are"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(settings, message):
    with pytest.raises(UserError, match=message):
        PretrainModule(**settings)
