"""What `compat/lightning.py` relies on, shown on a plain LightningModule."""

import signal

import pytest
import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

from lightning_llm.compat import lightning as compat
from tests.harness.tiny import trainer

ROWS = DataLoader([1.0] * 4)


class Plain(LightningModule):
    def __init__(self, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.batches, self.validations = [], []

    def training_step(self, batch, batch_idx):
        self.batches.append((self.current_epoch, batch_idx))
        return self.weight * batch

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.weight)

    def on_validation_end(self):
        self.validations.append(self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)


@pytest.fixture
def fit(tmp_path):
    def run(*callbacks, settings=(), **hooks):
        options = {"max_epochs": 1, "enable_checkpointing": False, **dict(settings)}
        trainer(tmp_path, callbacks=[*callbacks, LambdaCallback(**hooks)], **options).fit(module := Plain(), ROWS, ROWS)
        return module

    return run


def test_a_module_has_a_trainer_only_once_it_is_attached(fit):
    assert compat.attached_trainer(Plain()) is None
    assert compat.attached_trainer(module := fit()) is module.trainer


def test_a_hyperparameter_changes_for_checkpoints_and_loggers():
    compat.set_hyperparameter(module := Plain(), "rate", 2)
    assert module.hparams == module.hparams_initial == {"rate": 2}


def test_a_checkpoint_is_resumed_by_default_and_at_the_position_that_is_set(fit, tmp_path):
    fit(settings={"max_steps": 1}).trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    assert compat.read_without_weights(path, True)["state_dict"]["weight"].is_meta

    class Positioning(LambdaCallback):
        def on_train_start(self, fitting, _):
            compat.set_position(fitting, 2, 3)

    module = fit(Positioning(), settings={"max_epochs": 3}, setup=lambda t, *_, **__: compat.resume_by_default(t, path))
    assert module.batches[0] == (2, 3)
    assert module.global_step == 1 + len(module.batches)


def test_the_loggers_step_follows_the_optimisers(fit):
    fitting = fit().trainer
    fitting.fit_loop.epoch_loop._batches_that_stepped += 1
    compat.align_logger_step(fitting)
    assert fitting.fit_loop.epoch_loop.state_dict()["state_dict"] == {"_batches_that_stepped": 4}


def test_signal_handlers_stay_as_they_are(fit):
    handlers = [signal.getsignal(signal.SIGTERM)]
    note = {"on_train_start": lambda *_: handlers.append(signal.getsignal(signal.SIGTERM))}
    fit(setup=lambda fitting, *_, **__: compat.keep_signal_handlers(fitting), **note)
    fit(**note)
    assert handlers[0] == handlers[1] != handlers[2]


def test_a_batch_knows_whether_the_optimiser_stepped(fit):
    found = []
    fit(settings={"accumulate_grad_batches": 3}, on_train_batch_end=lambda t, *_: found.append(compat.just_stepped(t)))
    assert found == [False, False, True, True]


def test_the_loss_is_seen_before_its_backward_pass(fit):
    seen = []
    fit(on_train_start=lambda trainer, _: compat.before_backward(trainer, seen.append))
    assert [loss.grad_fn is not None for loss in seen] == [True]


def test_validation_runs_when_it_is_told_to_and_otherwise_by_lightnings_rule(fit):
    def decide(fitting, *_):
        assert compat.decide_validation(fitting, {2: True}.get(fitting.global_step)) == (fitting.global_step % 2 == 0)

    assert fit(on_train_start=lambda t, _: compat.validate_now(t), on_train_batch_end=decide).validations == [0, 2, 4]


def test_early_stopping_does_not_look_for_a_validation_metric_at_an_epochs_end(fit):
    hooks = {"on_train_batch_end": lambda fitting, *_: compat.decide_validation(fitting, False)}
    with pytest.raises(RuntimeError, match="not available"):
        fit(EarlyStopping("val/loss", check_on_train_epoch_end=True), **hooks)
    hooks["setup"] = lambda fitting, *_, **__: compat.validate_by_steps(fitting)
    fit(EarlyStopping("val/loss", check_on_train_epoch_end=True), **hooks)


def test_the_given_datasets_are_found(fit):
    found = []
    fit(setup=lambda fitting, *_, **__: found.extend(compat.given_datasets(fitting)))
    assert found == [ROWS.dataset]


@pytest.mark.parametrize(("strategy", "spawned", "forked"), [("ddp", 0, 0), ("ddp_spawn", 1, 0), ("ddp_fork", 1, 1)])
def test_launchers_are_told_apart(tmp_path, strategy, spawned, forked):
    launching = trainer(tmp_path, strategy=strategy, devices=2)
    assert (compat.is_spawned(launching), launching.strategy.launcher.is_interactive_compatible) == (spawned, forked)


def test_all_ranks_are_data_parallel_unless_the_user_asks_otherwise(tmp_path):
    def strategy(**layout):
        return trainer(tmp_path, strategy=ModelParallelStrategy(**layout), devices=2).strategy

    assert not compat.shard_without_tensor_parallelism(strategy(tensor_parallel_size=2))
    both = strategy(), strategy(data_parallel_size=2, tensor_parallel_size=1)
    assert compat.shard_without_tensor_parallelism(both[0])
    sizes = [{name: value for name, value in vars(each).items() if "parallel_size" in name} for each in both]
    assert sizes[0] == sizes[1]


def test_a_checkpoint_is_written_inside_the_wrapper(fit, tmp_path):
    fitting, path, seen = fit().trainer, tmp_path / "a.ckpt", []
    with compat.wrapping_lone_write(fitting.strategy, lambda run: seen.extend([path.exists(), run(), path.exists()])):
        fitting.save_checkpoint(path)
    assert seen == [False, None, True]
