"""`PretrainModule` on the stock Trainer, against plain PyTorch."""

import copy
import math
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lightning_llm import PretrainDataModule, PretrainModule, UserError
from tests.harness.tiny import (
    EOS,
    LLAMA,
    SGD,
    WITH_DROPOUT,
    check_same_weights,
    documents,
    ids_of,
    trainer,
    write_jsonl,
)

TEXTS = documents(20)
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 4}


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "corpus.jsonl", TEXTS)


def new_model(config=LLAMA):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, vocab_size=267))


def data(corpus, **settings):
    return PretrainDataModule(corpus, **{"tokenizer": "bytes", "max_length": 16, "batch_tokens": 32, **settings})


def next_that_fit(sequences, room):
    groups = [[]]
    for sequence in sequences:
        groups += [[]] if sum(map(len, groups[-1])) + len(sequence) > room else []
        groups[-1].append(sequence)
    return groups


def batches_by_hand(texts, isolate, batch_tokens):
    """Each micro-batch in file order as its sequences that have a target, when documents are cut at 16 tokens."""
    sequences = [ids[start : start + 16] for ids in map(ids_of, texts) for start in range(0, len(ids), 16)]
    if not isolate:
        sequences = [[token for piece in block for token in piece] for block in next_that_fit(sequences, 16)]
    return [[each for each in batch if len(each) > 1] for batch in next_that_fit(sequences, batch_tokens)]


def mean_loss(model, sequences):
    rows = [torch.tensor([ids]) for ids in sequences]
    return sum(model(row, labels=row).loss * (row.shape[1] - 1) for row in rows) / sum(r.shape[1] - 1 for r in rows)


def plain_loop(model, steps, clip=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for sequences in steps:
        optimizer.zero_grad()
        mean_loss(model, sequences).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("isolate", "clip", "options", "settings"),
    [
        (True, None, {}, {"batches_per_step": 4}),
        (False, 0.3, {}, {"batches_per_step": 4, "num_workers": 2}),
        (True, 0.3, {"gradient_checkpointing": True}, {"batches_per_step": 1, "batch_tokens": 128}),
    ],
)
def test_training_equals_a_plain_pytorch_loop(tmp_path, corpus, isolate, clip, options, settings):
    batches, count = batches_by_hand(TEXTS, isolate, settings.get("batch_tokens", 32)), settings["batches_per_step"]
    steps = [[each for batch in batches[step * count : (step + 1) * count] for each in batch] for step in range(3)]
    module = PretrainModule(new_model(), optimizer=SGD, learning_rate=0.1, **options)
    ours = data(corpus, shuffle=False, isolate_documents=isolate, **settings)
    passes = []
    module.model.model.layers[0].mlp.register_forward_pre_hook(
        lambda mlp, _: passes.append(1) if mlp.training else None
    )
    trainer(tmp_path, max_steps=3, gradient_clip_val=clip).fit(module, ours)
    check_same_weights(module.model.state_dict(), plain_loop(new_model(), steps, clip))
    assert len(passes) == 3 * settings["batches_per_step"] * (2 if options else 1)


def padded(sequences):
    ids = pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True, padding_value=-100)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}


def test_a_users_own_loader_is_weighted_by_tokens_across_the_accumulation(tmp_path):
    sequences = [ids_of(text) for text in TEXTS[:10]]
    module = PretrainModule(new_model(), optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9))
    loader = DataLoader(sequences, batch_size=2, collate_fn=padded)
    run = trainer(tmp_path, max_epochs=1, accumulate_grad_batches=3, gradient_clip_val=0.3)
    run.fit(module, loader, loader)
    expected = new_model()
    check_same_weights(module.model.state_dict(), plain_loop(expected, [sequences[:6], sequences[6:]], 0.3))
    assert run.callback_metrics["val/loss"].item() == pytest.approx(mean_loss(expected, sequences).item(), abs=1e-5)


def test_the_balancing_loss_of_a_mixture_of_experts_is_trained(tmp_path, corpus):
    module = PretrainModule(new_model(MIXTRAL), optimizer="SGD", learning_rate=0.1, aux_loss_coef=0.5)
    texts = [text.replace("é", "e").ljust(31, ".")[:31] for text in TEXTS]
    ours = data(write_jsonl(corpus, texts), shuffle=False, isolate_documents=False, batches_per_step=2)
    trainer(tmp_path, max_steps=1).fit(module, ours)
    expected = new_model(MIXTRAL | {"router_aux_loss_coef": 0.5})
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for ids in torch.tensor(batches_by_hand(texts, False, 32)[:2]):
        (expected(ids, labels=ids, output_router_logits=True).loss / 2).backward()
    optimizer.step()
    check_same_weights(module.model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("batch_tokens", [16, 80])
def test_validation_is_the_mean_over_all_tokens_of_each_source(tmp_path, corpus, batch_tokens):
    others = documents(3, seed=1)
    ours = data(None, val=[corpus, write_jsonl(tmp_path / "b.jsonl", others)], batch_tokens=batch_tokens, stride=4)
    (result,) = trainer(tmp_path).validate(PretrainModule(new_model()), ours, verbose=False)
    first, second = ([s for batch in batches_by_hand(texts, True, 16) for s in batch] for texts in (TEXTS, others))
    expected = {"val/loss": first + second, "val/corpus/loss": first, "val/b/loss": second}
    losses = {name: value for name, value in result.items() if name.endswith("loss")}
    assert losses == pytest.approx({name: mean_loss(new_model(), s).item() for name, s in expected.items()}, abs=1e-5)


def learning_rates(run, module, loader):
    rates = []
    record = LambdaCallback(on_train_batch_end=lambda t, *_: rates.append(t.optimizers[0].param_groups[0]["lr"]))
    run.callbacks.append(record)
    run.fit(module, loader)
    return rates


@pytest.mark.parametrize("limit", [{"max_steps": 10}, {"max_epochs": 2}])
def test_a_schedule_runs_over_max_steps_or_else_over_the_data(tmp_path, corpus, limit):
    module = PretrainModule(model_config=LLAMA, learning_rate=1e-3, schedule="linear", warmup_steps=2)
    rates = learning_rates(trainer(tmp_path, **limit), module, data(corpus, batch_tokens=128))
    total = len(rates)
    assert rates == pytest.approx([5e-4, 1e-3] + [1e-3 * (total - step) / (total - 2) for step in range(2, total)])


def test_a_schedule_over_several_windows_falls_steadily_to_its_end(tmp_path, corpus):
    module = PretrainModule(model_config=LLAMA, learning_rate=1e-3, schedule="cosine")
    rates = learning_rates(trainer(tmp_path, max_epochs=1), module, data(corpus, window_size=300))
    assert rates == sorted(rates, reverse=True)
    assert rates[0] == 1e-3
    assert 0 < rates[-1] < 2e-5


def test_the_default_optimiser_is_fused_adamw_without_decay_on_norms(tmp_path, corpus):
    run = trainer(tmp_path, max_steps=1)
    run.fit(PretrainModule(model_config=WITH_DROPOUT, weight_decay=0.1), data(corpus))
    (optimizer,) = run.optimizers
    assert isinstance(optimizer, torch.optim.AdamW)
    decay = {
        (weight.ndim, group["weight_decay"], group["fused"])
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    assert decay == {(2, 0.1, True), (1, 0.0, True)}


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_low_precision_follows_float32(tmp_path, corpus, precision):
    losses = []
    for each in ("32-true", precision):
        run = trainer(tmp_path, max_steps=4, precision=each, gradient_clip_val=1.0)
        run.fit(PretrainModule(new_model(), learning_rate=1e-2), data(corpus, val_size=3, batches_per_step=2))
        losses.append(run.callback_metrics["train/loss"].item())
    assert losses[1] == pytest.approx(losses[0], abs=0.05)
    assert losses[1] != losses[0]


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_on_a_gpu_follows_the_cpu(tmp_path, corpus, precision):
    losses = []
    for settings in ({}, {"accelerator": "cuda", "devices": 1, "precision": precision}):
        run = trainer(tmp_path, max_steps=4, gradient_clip_val=1.0, **settings)
        run.fit(PretrainModule(new_model(), learning_rate=1e-4), data(corpus))
        losses.append(run.callback_metrics["train/loss"].item())
    assert losses[1] == pytest.approx(losses[0], abs=0.05)


@pytest.mark.slow
def test_torch_compile_reaches_the_same_weights(tmp_path, corpus):
    modules = [PretrainModule(new_model(), optimizer=SGD, learning_rate=0.1, torch_compile=on) for on in (False, True)]
    for module in modules:
        trainer(tmp_path, max_steps=3).fit(module, data(corpus))
    check_same_weights(*(module.model.state_dict() for module in modules))


def test_a_loaded_model_trains_with_dropout_that_follows_the_seed(tmp_path, corpus):
    PretrainModule(model_config=WITH_DROPOUT).export(tmp_path / "start")

    def loss(seed):
        run = trainer(tmp_path, max_steps=1)
        run.fit(PretrainModule(tmp_path / "start"), data(corpus, tokenizer=None, shuffle=False, seed=seed))
        return run.callback_metrics["train/loss"].item()

    assert loss(0) == loss(0) != loss(1)


def test_an_export_and_a_checkpoint_both_load_whole(tmp_path, corpus):
    module = PretrainModule(new_model(LLAMA | {"tie_word_embeddings": True}), optimizer=torch.optim.Adam)
    run = trainer(tmp_path, max_steps=2)
    run.fit(module, data(corpus))
    module.export(tmp_path / "out")
    run.save_checkpoint(tmp_path / "a.ckpt")
    check_same_weights(
        AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), module.model.state_dict(), 0
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("é</s>") == [195, 169, EOS]
    loaded = PretrainModule.load_from_checkpoint(tmp_path / "a.ckpt")
    check_same_weights(loaded.state_dict(), module.state_dict(), 0)
    assert loaded.tokenizer.eos_token_id == EOS
    check_same_weights(copy.deepcopy(loaded).state_dict(), module.state_dict(), 0)


class Poisoned(PretrainModule):
    def __init__(self, steps):
        super().__init__(new_model(), optimizer=SGD, learning_rate=0.1)
        self.steps = steps

    def compute_loss(self, batch):
        sums = dict(super().compute_loss(batch))
        return sums | {"loss": sums["loss"] * (math.nan if self.global_step in self.steps else 1)}


def test_a_step_that_is_not_finite_is_skipped_and_counted(tmp_path, corpus):
    module, run = Poisoned([1]), trainer(tmp_path, max_steps=3, gradient_clip_val=0.3)
    run.fit(module, data(corpus, shuffle=False, batch_tokens=16))
    first, _, third = batches_by_hand(TEXTS, True, 16)[:3]
    check_same_weights(module.model.state_dict(), plain_loop(new_model(), [first, third], 0.3))
    assert run.callback_metrics["train/skipped_steps"] == 1


def test_a_run_that_stays_non_finite_stops_and_names_records(tmp_path, corpus):
    with pytest.raises(UserError, match=r"not finite for 20 steps.*corpus\.jsonl:\d+"):
        trainer(tmp_path, max_steps=30).fit(Poisoned(list(range(30))), data(corpus))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "x"}, "Both model and model_config"),
        ({"model_config": None}, "Set exactly one of model"),
        ({"learning_rate": 0}, "learning_rate is 0"),
        ({"optimizer": {"class_path": "torch.optim.AdamV"}}, "Did you mean Adam"),
        ({"optimizer": {"class_path": "torch.optim.SGD", "init_args": {"momentun": 1}}}, "Did you mean momentum"),
        ({"optimizer": partial(torch.optim.SGD, lr=1), "learning_rate": 2}, "Set only learning_rate"),
        ({"model_config": WITH_DROPOUT | {"n_positions": 8}}, "max_length is 16, but the model has only 8"),
        ({"schedule": "cosine"}, "Set trainer.max_steps"),
    ],
)
def test_a_wrong_setting_is_refused_before_the_first_step(tmp_path, corpus, options, message):
    run = trainer(tmp_path, max_epochs=-1)
    with pytest.raises(UserError, match=message):
        run.fit(PretrainModule(**{"model_config": LLAMA, **options}), data(corpus))
    assert run.global_step == 0


def test_a_steps_first_forward_pass_does_not_hold_the_last_steps_gradients(tmp_path):
    model, held = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA, vocab_size=267)), []

    def note(embeddings, _):
        if embeddings.training:
            held.append(embeddings.weight.grad is not None)

    model.get_input_embeddings().register_forward_pre_hook(note)
    data = PretrainDataModule("demo://text", tokenizer="bytes", max_length=32, batch_tokens=32, batches_per_step=2)
    trainer(tmp_path, max_steps=2, enable_checkpointing=False).fit(PretrainModule(model), data)
    assert held == [False, True, False, True]
