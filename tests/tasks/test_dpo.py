"""DPO against TRL and the papers' formulas, and the life of its reference."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import logsigmoid

from lightning_llm import DPODataModule, DPOModule, SFTDataModule, SFTModule, UserError
from lightning_llm.core.module.packed import Reference
from tests.harness.tiny import LLAMA, WITH_DROPOUT, check_same_weights, trainer, write_jsonl
from tests.tasks.chats import BYTES, MIXTRAL, PLAIN_SGD, Logged, conversations, new_model, pairs, saved_model

RECORDS = pairs(5)
BETA = 0.3


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "pairs.jsonl", RECORDS)


def one_step(tmp_path, path, config=LLAMA, **settings):
    """The policy differs from its reference. Without experts the step has several batches, and fillers."""
    if settings.get("loss_type") not in ("simpo", "orpo"):
        settings["ref_model"] = saved_model(tmp_path / "reference", config, seed=1)
    module, run = DPOModule(new_model(config), beta=BETA, **PLAIN_SGD | settings), trainer(tmp_path, max_steps=1)
    budget = {"max_length": 128, "batch_tokens": 128, "batches_per_step": 7} if config is LLAMA else {}
    run.fit(module, DPODataModule(path, **budget))
    return module.model, {name.removeprefix("train/"): float(value) for name, value in run.callback_metrics.items()}


def check_step(ours, logged, plain, loss):
    loss.backward()
    assert logged["loss"] == pytest.approx(loss.item(), rel=1e-5, abs=1e-5)
    scale = max(1, *(weight.grad.abs().max().item() for weight in plain.parameters()))
    torch.optim.SGD(plain.parameters(), lr=PLAIN_SGD["learning_rate"]).step()
    check_same_weights(ours.state_dict(), plain.state_dict(), 1e-5 * scale * PLAIN_SGD["learning_rate"])


@pytest.mark.parametrize(
    ("loss_type", "config"), [("sigmoid", LLAMA), ("hinge", LLAMA), ("ipo", LLAMA), ("sigmoid", MIXTRAL)]
)
def test_loss_gradient_and_rewards_equal_trls(tmp_path, path, loss_type, config):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": roles[key], "content": text}] for key, text in record.items()} for record in RECORDS]
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    arguments = DPOConfig(str(tmp_path), loss_type=[loss_type], beta=BETA, **plain)
    models = new_model(config), new_model(config, seed=1)
    peer = DPOTrainer(*models, arguments, train_dataset=Dataset.from_list(rows), processing_class=BYTES)
    loss = peer.compute_loss(peer.model.train(), peer.data_collator(list(peer.train_dataset)))
    ours, logged = one_step(tmp_path, path, config, loss_type=loss_type)
    check_step(ours, logged, peer.model, loss)
    for name in ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies", "logps/chosen"):
        assert logged[name] == pytest.approx(peer._metrics["train"][name][0], rel=1e-5, abs=1e-5)


def plain_scores(model):
    """Summed log-probabilities and lengths of the answers, each [chosen or rejected, pairs]."""
    scores, lengths = [], []
    for side in ("chosen", "rejected"):
        for record in RECORDS:
            prompt = BYTES.encode(f"<user>{record['prompt']}</s><assistant>")
            answer = BYTES.encode(f"<answer>{record[side]}</answer></s>")
            log_probs = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
            scores.append(log_probs[range(len(answer)), answer].sum())
            lengths.append(len(answer))
    return torch.stack(scores).view(2, -1), torch.tensor(lengths).view(2, -1)


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo_sum", "simpo", "orpo"])
def test_the_other_losses_equal_their_formulas(tmp_path, path, loss_type):
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    plain = new_model()
    (policy, lengths), (reference, _) = plain_scores(plain), plain_scores(new_model(seed=1))
    h, means = (policy[0] - policy[1]) - (reference[0] - reference[1]), policy / lengths
    peer = SimpleNamespace(beta=BETA, alpha=0.0, loss_type="simpo", simpo_gamma=0.7, label_smoothing=0.1)
    peer.accelerator = SimpleNamespace(device="cpu")
    settings, losses = {
        "sigmoid": ({"label_smoothing": 0.1}, -0.9 * logsigmoid(BETA * h) - 0.1 * logsigmoid(-BETA * h)),
        "ipo_sum": ({}, (h - 1 / (2 * BETA)) ** 2),
        "simpo": ({"label_smoothing": 0.1, "simpo_gamma": 0.7}, CPOTrainer.cpo_loss(peer, *means)[0]),
        "orpo": ({}, -means[0] - ORPOTrainer.odds_ratio_loss(peer, *means)[0]),
    }[loss_type]
    ours, logged = one_step(tmp_path, path, loss_type=loss_type, nll_loss_coef=0.2, **settings)
    check_step(ours, logged, plain, (losses - 0.2 * means[0]).mean())


@pytest.mark.parametrize("start", ["whole", "new adapter", "trained adapter", "merged adapter"])
def test_the_first_loss_is_ln_2_despite_dropout(tmp_path, path, start):
    model, lora = saved_model(tmp_path / "base", WITH_DROPOUT), {"r": 2, "lora_dropout": 0.5}
    if start in ("trained adapter", "merged adapter"):
        first, chats = (
            SFTModule(model, lora=lora, learning_rate=0.05),
            write_jsonl(tmp_path / "c.jsonl", conversations(4)),
        )
        trainer(tmp_path, max_steps=3).fit(first, SFTDataModule(chats, max_length=128))
        first.export(model := tmp_path / "adapter", adapter=True)
    lora = lora if start in ("new adapter", "trained adapter") else None
    module, logged = DPOModule(model, lora=lora, learning_rate=0.03, gradient_checkpointing=True), Logged()
    run = trainer(tmp_path, max_steps=3, callbacks=[logged], enable_checkpointing=False)
    run.fit(module, DPODataModule(path, max_length=128))
    assert logged.rows[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert logged.rows[2]["train/loss"] < math.log(2) - 0.01


def test_the_reference_sees_each_pair_once_and_shares_the_weights_under_an_adapter(tmp_path, monkeypatch):
    seen, log_probs = [], Reference.log_probs
    monkeypatch.setattr(
        Reference, "log_probs", lambda self, batch: seen.extend(batch["shared"]) or log_probs(self, batch)
    )
    data = DPODataModule(write_jsonl(tmp_path / "p.jsonl", pairs(12)), val_size=3, max_length=128, batch_tokens=200)
    module = DPOModule(saved_model(tmp_path / "base"), lora={"r": 2})
    trainer(tmp_path, max_epochs=3).fit(module, data)
    assert len(seen) == 2 * 12
    policy = {weight.data_ptr() for weight in module.parameters()}
    copied = [name for name, weight in module.reference.model.named_parameters() if weight.data_ptr() not in policy]
    assert copied
    assert all("lora_" in name for name in copied)


@pytest.mark.parametrize("start", ["folder", "config", "config with lora"])
def test_a_resumed_run_has_the_same_reference(tmp_path, path, start):
    origin = {"model": saved_model(tmp_path / "base")} if start == "folder" else {"model_config": LLAMA}

    def fit(steps, seed, checkpoint=None):
        torch.manual_seed(seed)
        module, run = DPOModule(**origin, lora="lora" in start, **PLAIN_SGD), trainer(tmp_path, max_steps=steps)
        run.fit(module, DPODataModule(path, max_length=128, batch_tokens=128), ckpt_path=checkpoint)
        run.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.state_dict()

    unbroken, early = fit(6, seed=0), fit(2, seed=0)
    assert torch.load(tmp_path / "2.ckpt")["state_dict"].keys() <= early.keys()
    check_same_weights(fit(6, seed=1, checkpoint=tmp_path / "2.ckpt"), unbroken)
    if start == "folder":
        saved_model(tmp_path / "base", seed=5)
        with pytest.raises(UserError, match="the reference model has changed"):
            fit(6, seed=0, checkpoint=tmp_path / "2.ckpt")


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_the_reference_runs_in_the_policys_precision(tmp_path, path, precision):
    run = trainer(tmp_path, max_steps=1, precision=precision)
    run.fit(DPOModule(saved_model(tmp_path / "base")), DPODataModule(path))
    assert float(run.callback_metrics["train/rewards/margins"]) == 0


def test_equal_sides_are_named_and_alone_they_stop_the_run(tmp_path):
    same = {"prompt": "Q", "chosen": "A", "rejected": "A"}
    data = DPODataModule(write_jsonl(tmp_path / "p.jsonl", [same | {"rejected": "B"}, same]), tokenizer="bytes")
    assert "p.jsonl:2: equal sides" in data.report()["examples"]["equal sides"][0]
    assert data.preview(2) == [[("<user>Q</s><assistant>", False), (f"<answer>{a}</answer></s>", True)] for a in "AB"]
    with pytest.raises(UserError, match="equal sides"):
        trainer(tmp_path).fit(DPOModule(model_config=LLAMA), DPODataModule(write_jsonl(tmp_path / "q.jsonl", [same])))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_type": "sigmod"}, "Did you mean sigmoid"),
        ({"beta": 0}, "beta is 0"),
        ({"label_smoothing": 0.5}, "below 0.5"),
        ({"label_smoothing": 0.1, "loss_type": "ipo"}, "applies to sigmoid and simpo"),
        ({"ref_model": "other", "loss_type": "orpo"}, "uses no reference"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(settings, message):
    with pytest.raises(UserError, match=message):
        DPOModule(model_config=LLAMA, **settings)


@pytest.mark.slow
def test_every_real_preference_file_trains_with_nothing_left_out(real_data, tmp_path):
    tokenizer = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for path in sorted((real_data / "preference").iterdir()):
        report = DPODataModule(path, tokenizer=tokenizer, max_length=100_000).report()
        assert (report["records_kept"], report["changed"]) == (len(json.loads(path.read_bytes())), {})
        run = trainer(tmp_path, max_steps=1)
        run.fit(DPOModule(model_config=LLAMA), DPODataModule(path, tokenizer=tokenizer, batch_tokens=1024))
        assert float(run.callback_metrics["train/loss"]) == pytest.approx(math.log(2))


@pytest.mark.parametrize("option", ["model", "ref_model"])
@pytest.mark.parametrize("tokenizer", [None, "bytes"])
def test_a_run_that_has_not_finished_is_named_as_such(tmp_path, option, tokenizer):
    saved_model(tmp_path / "start")
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    (tmp_path / "run" / "checkpoints" / "step-2.ckpt").touch()
    module = DPOModule(**{"model": tmp_path / "start", option: tmp_path / "run"}, tokenizer=tokenizer)
    with pytest.raises(UserError, match=r"has not finished.*lightning-llm export"):
        module.export(tmp_path / "export")


def test_a_finished_run_stands_for_its_export_as_model_and_as_reference(tmp_path):
    saved_model(tmp_path / "run" / "model")
    module, run = DPOModule(tmp_path / "run", ref_model=tmp_path / "run"), trainer(tmp_path, max_steps=1)
    check_same_weights(module.model.state_dict(), new_model().state_dict(), 0)
    run.fit(module, DPODataModule(write_jsonl(tmp_path / "pairs.jsonl", pairs(2))))
    assert float(run.callback_metrics["train/loss"]) == pytest.approx(math.log(2))


@pytest.mark.parametrize("loss_type", ["sigmoid", "hinge", "ipo", "ipo_sum", "simpo", "orpo"])
def test_a_pair_alone_in_its_micro_batch_gets_the_gradient_that_it_has_among_others(tmp_path, path, loss_type):
    reference = {} if loss_type in ("simpo", "orpo") else {"ref_model": saved_model(tmp_path / "reference", seed=1)}
    module = DPOModule(new_model(), loss_type=loss_type, beta=BETA, **reference)
    data, weights = DPODataModule(path, tokenizer="bytes"), list(module.model.parameters())
    records = [data.encode(record) for record in RECORDS]
    alone = sum(module.compute_loss(data.collate([record]))["loss"] for record in records)
    together = module.compute_loss(data.collate(records))["loss"]
    for own, expected in zip(*(torch.autograd.grad(loss, weights) for loss in (alone, together)), strict=True):
        assert (own - expected).norm() <= 1e-4 * expected.norm()
