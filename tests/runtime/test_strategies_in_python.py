"""The sharded strategies under a bare Trainer."""

from functools import partial

import pytest
import torch
from lightning import Callback
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from torch.utils.data import DataLoader

from lightning_llm import DPODataModule, DPOModule, PretrainModule, TaskModule, UserError
from lightning_llm.runtime.gradients import ZeroGradient
from lightning_llm.runtime.strategies.zero import require_supported
from tests.harness.launch import succeed
from tests.harness.tasks import TWO_LAYERS
from tests.harness.tiny import LLAMA, check_same_weights, exported, trainer, write_jsonl
from tests.tasks.chats import PLAIN_SGD, new_model, pairs, saved_model

STRATEGIES = {"fsdp": ModelParallelStrategy}


def strategy_of(name):
    return STRATEGIES[name]() if name in STRATEGIES else name


def rows():
    """Each has another number of targets, which no plan has counted."""
    ids = torch.randint(256, (8, 12), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row.where(torch.arange(12) > n, -100)} for n, row in enumerate(ids)]


def fit_twice(folder, name):
    module = PretrainModule(new_model(TWO_LAYERS), tokenizer="bytes", **PLAIN_SGD)
    settings = {"devices": 2, "accumulate_grad_batches": 4, "max_epochs": 1, "gradient_clip_algorithm": "value"}
    for _ in range(2):
        fitting = trainer(folder, strategy=strategy_of(name), gradient_clip_val=0.02, **settings)
        fitting.fit(module, DataLoader(rows()))
    (found,) = fitting.validate(module, DataLoader(rows()), verbose=False)
    module.export(folder / "model")
    (folder / f"loss-{fitting.global_rank}").write_text(str(found["val/loss"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp"])
def test_two_fits_on_a_loader_of_ones_own_equal_a_plain_loop(name, tmp_path):
    succeed(partial(fit_twice, tmp_path, name), 2)
    model = new_model(TWO_LAYERS)
    batch = next(iter(DataLoader(rows(), batch_size=8)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.02)
        optimizer.step()
    model.save_pretrained(tmp_path / "plain")
    check_same_weights(exported(tmp_path / "model"), exported(tmp_path / "plain"))
    assert float((tmp_path / "loss-1").read_text()) == pytest.approx(model(**batch).loss.item(), abs=1e-5)


class TakesTwoPaths(TaskModule):
    """A row's first id chooses the order of the layers, and whether the last norm is used."""

    def compute_loss(self, batch):
        ids, decoder = batch["input_ids"], self.model.model
        states, path = decoder.embed_tokens(ids), int(ids[0, 0])
        for layer in decoder.layers[:: 1 if path % 2 else -1]:
            states = states + layer.mlp(states)
        return {"loss": (decoder.norm(states) if path in (0, 3) else states).sin().sum(), "targets": ids.numel()}


class SkipsItsNorm(TaskModule):
    def compute_loss(self, batch):
        ids = batch["input_ids"]
        with self.model.model.norm.register_forward_hook(
            lambda _, given, own: own if ids[0, 0] in (0, 3) else given[0]
        ):
            return {"loss": self.model(ids).logits.sin().mean(2).sum(), "targets": ids.numel()}


def fit_under_each(folder, task, names, devices):
    for name in names:
        module = task(new_model(TWO_LAYERS), tokenizer="bytes", **PLAIN_SGD)
        loader = DataLoader([{"input_ids": torch.arange(first, first + 9)} for first in range(4)])
        settings = {"devices": devices, "accumulate_grad_batches": 4 // devices, "max_epochs": 2}
        trainer(folder, strategy=strategy_of(name), **settings).fit(module, loader)
        module.export(folder / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "names"),
    [
        (TakesTwoPaths, ["deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_2_offload"]),
        (SkipsItsNorm, ["fsdp"]),
    ],
)
def test_ranks_that_use_other_weights_add_up_the_right_gradients(task, names, tmp_path):
    succeed(partial(fit_under_each, tmp_path, task, names, 2), 2)
    fit_under_each(tmp_path, task, ["auto"], 1)
    for name in names:
        check_same_weights(exported(tmp_path / name), exported(tmp_path / "auto"))


def held(model):
    """The number of weights that this rank keeps for the model."""
    parts = (getattr(weight, "ds_tensor", getattr(weight, "_local_tensor", weight)) for weight in model.parameters())
    return sum(part.numel() for part in parts if not part.is_meta)


class CountsWeights(Callback):
    def on_fit_start(self, trainer, module):
        self.on_device = [held(module.model), held(module.reference.model)]


def fit_and_count(folder, name):
    module, counter = DPOModule(str(folder / "base"), **PLAIN_SGD), CountsWeights()
    data = DPODataModule(folder / "pairs.jsonl", tokenizer="bytes", max_length=128)
    fitting = trainer(folder, strategy=strategy_of(name), devices=2, max_steps=1)
    fitting.callbacks.append(counter)
    fitting.fit(module, data)
    torch.save([*counter.on_device, held(module.model)], folder / f"held-{fitting.global_rank}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepspeed_stage_3", "fsdp"])
def test_a_device_holds_its_share_of_model_and_reference_and_one_host_the_whole(name, tmp_path):
    saved_model(tmp_path / "base", TWO_LAYERS)
    write_jsonl(tmp_path / "pairs.jsonl", pairs(4))
    succeed(partial(fit_and_count, tmp_path, name), 2)
    whole = held(new_model(TWO_LAYERS))
    half = pytest.approx(whole / 2, rel=0.01)
    assert [torch.load(tmp_path / f"held-{rank}") for rank in (0, 1)] == [[half, half, whole], [half, half, 0]]


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (partial(ModelParallelStrategy, tensor_parallel_size=2), "without tensor parallelism"),
        pytest.param(partial(DeepSpeedStrategy, stage=0), "stage 1, 2 or 3", marks=pytest.mark.slow),
        pytest.param(
            partial(DeepSpeedStrategy, config={"zero_optimization": {"stage": 2}, "gradient_clipping": 1.0}),
            "set trainer.gradient_clip_val",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_strategy_that_would_train_otherwise_is_refused(strategy, message, tmp_path):
    with pytest.raises(UserError, match=message):
        trainer(tmp_path, strategy=strategy(), devices=1).fit(PretrainModule(model_config=LLAMA), DataLoader(rows()))


@pytest.mark.parametrize(
    ("settings", "precision", "message"),
    [
        ({"bf16": {"enabled": True}}, "32-true", "Set it to bf16-mixed"),
        ({"fp16": {"enabled": True}}, "bf16-mixed", "Set it to 16-mixed"),
        ({"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}, "32-true", r"\.reduce_bucket_size"),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"ratio": 0.5}}}, "32-true", "offload ratio"),
        ({"data_types": {"grad_accum_dtype": "fp32"}}, "bf16-mixed", "grad_accum_dtype at stage 1"),
    ],
)
def test_a_deepspeed_config_that_would_train_otherwise_is_refused(settings, precision, message):
    require_supported({"zero_optimization": {"stage": 1}, "bf16": {"enabled": False}}, precision)
    with pytest.raises(UserError, match=message):
        require_supported({"zero_optimization": {"stage": 1}} | settings, precision)


@pytest.mark.slow
def test_zero_3_refuses_to_compile(tmp_path):
    module = PretrainModule(model_config=LLAMA, torch_compile=True)
    with pytest.raises(UserError, match="Turn it off, or use"):
        trainer(tmp_path, strategy="deepspeed_stage_3", devices=1).fit(module, DataLoader(rows()))


def fit_with_layerdrop(folder):
    config = {"model_type": "opt", "hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

    def fit(layerdrop):
        run = trainer(folder, strategy=ModelParallelStrategy(), devices=2, max_steps=1)
        run.fit(PretrainModule(model_config=config | {"layerdrop": layerdrop}), DataLoader(rows()))
        return run.global_step

    with pytest.raises(UserError, match="Set layerdrop to 0"):
        fit(0.1)
    assert fit(0.0) == 1


@pytest.mark.slow
def test_layerdrop_is_refused_on_every_rank_where_weights_are_sharded(tmp_path):
    succeed(partial(fit_with_layerdrop, tmp_path), 2)


def test_a_gradient_that_zero_leaves_scaled_is_unscaled_before_it_is_clipped():
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad, optimizer = torch.tensor([8.0, 1.0]), torch.optim.SGD([weight], lr=1)
    ZeroGradient(None, optimizer).clamp(1)
    optimizer.step(grad_scale=0.25)
    assert weight.tolist() == [-1, -0.25]


def test_true_half_precision_leaves_the_rotary_frequencies_exact(tmp_path):
    module = PretrainModule(new_model(), tokenizer="bytes", **PLAIN_SGD)
    trainer(tmp_path, precision="bf16-true", max_steps=1).fit(module, DataLoader(rows()))
    assert module.model.dtype == torch.bfloat16
    assert module.model.model.rotary_emb.inv_freq.equal(new_model().model.rotary_emb.inv_freq)
