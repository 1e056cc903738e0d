"""The optimisers that have a name, against torch's own."""

import re

import pytest
import torch
from torch import nn

from lightning_llm import PretrainDataModule, PretrainModule, SFTModule, UserError
from lightning_llm.core.module.optimizers import OptimizerRecipe
from lightning_llm.modeling.muon import Muon, orthogonalized
from tests.harness.tiny import LLAMA, check_same_weights, documents, ids_of, trainer, write_jsonl
from tests.tasks.chats import MIXTRAL, Logged, new_model

WIDE = LLAMA | {"hidden_size": 64, "intermediate_size": 128}


def fit(folder, steps, checkpoint=None, texts=1, **settings):
    module, run = PretrainModule(new_model(WIDE), **settings), trainer(folder, max_steps=steps, callbacks=[Logged()])
    data = PretrainDataModule(write_jsonl(folder / "text.jsonl", documents(texts)), tokenizer="bytes")
    run.fit(module, data, ckpt_path=checkpoint)
    run.save_checkpoint(folder / f"{steps}.ckpt")
    return module


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (3, 16, 24)])
def test_orthogonalising_applies_the_quintic_to_each_matrix_s_singular_values(shape):
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd((matrices := torch.randn(shape)).double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert 0.6 < values.min() < values.max() < 1.25
    torch.testing.assert_close(orthogonalized(matrices, 5), (left * values[..., None, :] @ right).float())


def test_muon_takes_the_steps_of_torchs_muon_and_adamw_under_one_schedule(tmp_path, monkeypatch):
    """torch's own iterations are in bfloat16, so they are given float32 here."""
    ours = fit(tmp_path, 3, optimizer="muon", learning_rate=0.01, weight_decay=0.1, warmup_steps=3)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    model, ids = new_model(WIDE), torch.tensor([ids_of(documents(1)[0])])
    hidden = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    others = [{"params": [model.model.embed_tokens.weight, model.lm_head.weight], "weight_decay": 0.1}]
    others += [{"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0}]
    muon = torch.optim.Muon(hidden, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, betas=(0.9, 0.95))
    for step in range(3):
        model.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        for group in muon.param_groups + adamw.param_groups:
            group["lr"] = 0.01 * (step + 1) / 3
        muon.step()
        adamw.step()
    check_same_weights(ours.model.state_dict(), model.state_dict(), 1e-4)


@pytest.mark.parametrize(
    ("settings", "hidden"),
    [
        ({"model_config": MIXTRAL}, {"q_proj", "k_proj", "v_proj", "o_proj", "gate", "gate_up_proj", "down_proj"}),
        ({"model_config": LLAMA, "lora": {"target_modules": ["q_proj", "lm_head", "embed_tokens"]}}, {"q_proj"}),
    ],
)
def test_muon_is_for_the_hidden_matrices_and_experts(settings, hidden):
    module = SFTModule(**settings)
    names = {weight: name for name, weight in module.model.named_parameters()}
    first, *rest = OptimizerRecipe("muon", None, None, 1e-3).build(module, fused=True).param_groups
    assert [group["use_muon"] for group in (first, *rest)] == [True] + [False] * len(rest)
    assert {re.findall(r"\w+_proj|gate|\w+$", names[weight])[0] for weight in first["params"]} == hidden


@pytest.mark.parametrize("name", ["muon", "adamw_8bit"])
def test_a_run_resumes_exactly_and_keeps_its_optimiser(name, tmp_path):
    settings = {"texts": 20, "learning_rate": 0.01}
    unbroken, _ = (fit(tmp_path, steps, optimizer=name, **settings) for steps in (4, 2))
    resumed = fit(tmp_path, 4, tmp_path / "2.ckpt", optimizer=name, **settings)
    check_same_weights(resumed.state_dict(), unbroken.state_dict(), 0)
    assert PretrainModule.load_from_checkpoint(tmp_path / "4.ckpt").hparams["optimizer"] == name
    with pytest.raises(UserError, match="optimizer was"):
        fit(tmp_path, 4, tmp_path / "2.ckpt", optimizer="adamw", **settings)


def test_8_bit_adamw_follows_adamw_with_a_quarter_of_its_state(tmp_path):
    settings = {"texts": 20, "learning_rate": 0.003, "weight_decay": 0.1, "warmup_steps": 4}
    small, usual = (fit(tmp_path, 12, optimizer=name, **settings) for name in ("adamw_8bit", "adamw"))
    losses = [[row["train/loss"] for row in each.trainer.callbacks[0].rows] for each in (small, usual)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert losses[0][-1] < 0.5 * losses[0][0]

    def state_bytes(module, name):
        state = module.trainer.optimizers[0].state[module.model.get_parameter(name)]
        return sum(value.nbytes for key, value in state.items() if torch.is_tensor(value) and "qmap" not in key)

    for name, share in (("model.layers.0.mlp.up_proj.weight", 0.25), ("model.embed_tokens.weight", 1)):
        assert state_bytes(small, name) / state_bytes(usual, name) == pytest.approx(share, abs=0.01)


def test_a_name_has_the_tasks_own_rate_and_takes_arguments():
    assert OptimizerRecipe("muon", None, None, 2e-5).learning_rate == 2e-5
    recipe = OptimizerRecipe({"class_path": "muon", "init_args": {"momentum": 0.5}}, None, None, 2e-5)
    optimizer = recipe.build(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), fused=True)
    assert (type(optimizer), optimizer.defaults["momentum"], recipe.learning_rate) == (Muon, 0.5, 2e-5)
    with pytest.raises(UserError, match="Did you mean adamw_8bit"):
        SFTModule(optimizer="adam_8bit")
    with pytest.raises(UserError, match="Did you mean momentum"):
        SFTModule(optimizer={"class_path": "muon", "init_args": {"momentun": 0.5}})
