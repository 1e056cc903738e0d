"""One step of a task, on one process or on several, to compare with the loss that another library computes."""

import pytest
import torch

import lightning_llm
from tests.harness.launch import succeed, write_config
from tests.harness.promises import metrics
from tests.harness.tiny import check_same_weights, exported, trainer

PEER = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
# At this rate the weights move by the gradient itself.
WHOLE_STEP = {"optimizer": "torch.optim.SGD", "learning_rate": 1.0}


def one_step(folder, module, data, processes):
    """`module` and `data` are each a task's name and its settings. Gives the weights and the step's metrics."""
    parts = {"model": (f"{module[0]}Module", WHOLE_STEP | module[1]), "data": (f"{data[0]}DataModule", data[1])}
    if processes == 1:
        module, data = (getattr(lightning_llm, name)(**settings) for name, settings in parts.values())
        (run := trainer(folder, max_steps=1)).fit(module, data)
        weights, logged = module.model.state_dict(), run.callback_metrics
    else:
        config = {key: {"class_path": f"lightning_llm.{name}", "init_args": own} for key, (name, own) in parts.items()}
        config["trainer"] = {"max_steps": 1, "default_root_dir": str(folder / "run")}
        succeed(["fit", f"--config={write_config(folder / 'config.yaml', config)}"], processes)
        weights, logged = exported(folder / "run" / "model"), metrics(folder / "run")[0]
    return weights, {name.removeprefix("train/"): float(value) for name, value in logged.items()}


def check_step(weights, logged, peer, loss):
    """The loss and each number of the gradient, to 1e-5."""
    loss.backward()
    assert logged["loss"] == pytest.approx(loss.item(), abs=1e-5), (logged, loss)
    assert max(weight.grad.abs().max() for weight in peer.parameters() if weight.grad is not None) > 0.01
    torch.optim.SGD(peer.parameters(), lr=WHOLE_STEP["learning_rate"]).step()
    check_same_weights(weights, peer.state_dict(), 1e-5)
