"""GRPO and GSPO against TRL, on the completions that we sampled, and what a run does around its steps."""

import json
import math
import threading

import pytest
import torch
from lightning import Callback

from lightning_llm import GRPODataModule, GRPOModule, RunFolder, SFTDataModule, SFTModule, UserError
from tests.harness.tiny import LLAMA, WITH_DROPOUT, check_same_weights, trainer, write_jsonl
from tests.tasks.chats import BYTES, MIXTRAL, PLAIN_SGD, conversations, saved_model
from tests.tasks.judges import capitals, parity, prompts, stopping_model

RECORDS = prompts(5)
SIZE = {"num_generations": 4, "max_completion_length": 7}
REWARDS = {"reward_funcs": [capitals, parity], "reward_weights": [1.0, 0.5]}


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "prompts.jsonl", RECORDS)


class Steps(Callback):
    """Each step's gradient and metrics."""

    def __init__(self):
        self.gradients, self.rows = [], []

    def on_train_start(self, trainer, module):
        def note(*_):
            self.gradients.append([weight.grad.clone() for weight in module.parameters() if weight.requires_grad])

        trainer.optimizers[0].register_step_post_hook(note)

    def on_train_batch_end(self, trainer, *_):
        if len(self.gradients) > len(self.rows):
            self.rows.append({key.removeprefix("train/"): float(v) for key, v in trainer.callback_metrics.items()})


def fit(folder, module, data, steps, checkpoint=None, **settings):
    run = trainer(folder, max_steps=steps, callbacks=[record := Steps()], enable_checkpointing=False, **settings)
    run.fit(module, data, ckpt_path=checkpoint)
    return record


def with_trl(folder, completions, settings):
    """Its gradients and metrics for steps on these completions."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "max_grad_norm": 0}
    plain |= {"optim": "sgd", "lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no"}
    plain |= {"shuffle_dataset": False, "use_bias_correction_kl": False, "disable_tqdm": True}
    steps = {"per_device_train_batch_size": len(completions), "max_steps": settings["num_iterations"]}
    arguments = GRPOConfig(str(folder), reward_weights=REWARDS["reward_weights"], **plain | steps | settings)
    gradients, callback = [], TrainerCallback()
    callback.on_pre_optimizer_step = lambda *_, model, **__: gradients.append(
        [w.grad.clone() for w in model.parameters()]
    )
    rows = Dataset.from_list(RECORDS)
    peer = GRPOTrainer(
        str(folder / "base"), REWARDS["reward_funcs"], arguments, rows, None, BYTES, callbacks=[callback]
    )
    peer._generate_single_turn = lambda *_: (completions, None, None)
    peer.train()
    return gradients, peer.state.log_history


GSPO = {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4, "learning_rate": 0.002}


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "dapo", "epsilon": 0.05, "epsilon_high": 0.08, "temperature": 1.3},
        {"loss_type": "grpo", "beta": 0.3, "epsilon": 0.02, "delta": 1.03, "temperature": 0.8, "learning_rate": 0.004},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "epsilon": 0.02, "mask_truncated_completions": True},
        {"loss_type": "grpo", **GSPO},
        {"loss_type": "dapo", "beta": 0.3, **GSPO},
    ],
    ids=["dapo", "grpo with KL", "dr_grpo", "GSPO", "GSPO with KL"],
)
def test_three_steps_on_one_rollout_have_trls_losses_gradients_and_metrics(tmp_path, monkeypatch, path, settings):
    """Ours take several batches and a filler. The later steps have ratios to clip."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    sampled = []

    def noted(completion_ids, **arguments):
        sampled.extend(completion_ids)
        return capitals(**arguments)

    base, settings = tmp_path / "base", SIZE | {"num_iterations": 3, "learning_rate": 0.02} | settings
    stopping_model().save_pretrained(base)
    BYTES.save_pretrained(base)
    module = GRPOModule(base, optimizer="torch.optim.SGD", **REWARDS | {"reward_funcs": [noted, parity]}, **settings)
    batches = 2 if "beta" in settings else 6
    ours = fit(
        tmp_path,
        module,
        GRPODataModule(path, max_length=64, batch_tokens=170, batches_per_step=batches, shuffle=False),
        3,
    )
    gradients, logged = with_trl(tmp_path, sampled, settings)
    torch.testing.assert_close(ours.gradients, gradients, atol=1e-5, rtol=0)
    assert max(gradient.abs().max() for gradient in gradients[0]) > 0.01
    assert 0 < ours.rows[0]["completions/clipped_ratio"] < 1
    assert ours.rows[0]["clip_ratio"] == 0 < ours.rows[2]["clip_ratio"]
    for row, theirs in zip(ours.rows, logged, strict=False):
        theirs = logged[0] | theirs | {"clip_ratio": theirs["clip_ratio/region_mean"]}
        names = ["loss", "clip_ratio", "reward", "rewards/parity/mean", "frac_reward_zero_std", *["kl"] * ("kl" in row)]
        names += ["completions/mean_length", "completions/clipped_ratio"]
        assert [row[name] for name in names] == pytest.approx([theirs[name] for name in names], abs=1e-5)
        assert row["rewards/parity/missing"] == pytest.approx(3 / 5)


def test_a_groups_prompt_is_computed_once_and_a_group_without_advantage_not_at_all(tmp_path, path):
    sampled, seen = [], []

    def noted(completion_ids, level):
        sampled.extend(zip(completion_ids, level, strict=True))
        return [0 if own == 3 else number for number, own in enumerate(level)]

    model = stopping_model()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    fit(tmp_path, GRPOModule(model, reward_funcs=noted, **SIZE), GRPODataModule(path, tokenizer=BYTES), 1)
    asked = sum(len(record["prompt"][0]["content"].encode()) + 2 for record in RECORDS if record["level"] != 3)
    assert seen[-1] == asked + sum(1 + len(ids) for ids, level in sampled if level != 3)


@pytest.mark.parametrize(
    ("config", "settings", "precision"),
    [
        (WITH_DROPOUT, {"lora": {"r": 2, "lora_dropout": 0.5}, "gradient_checkpointing": True}, "32-true"),
        (MIXTRAL, {}, "bf16-mixed"),
        (LLAMA, {}, "bf16-true"),
    ],
)
def test_the_policy_starts_as_its_reference_and_learns(tmp_path, path, config, settings, precision):
    module = GRPOModule(saved_model(tmp_path / "base", config), beta=0.1, **REWARDS, **SIZE, **PLAIN_SGD, **settings)
    record = fit(tmp_path, module, GRPODataModule(path, max_length=64), 2, precision=precision)
    assert record.rows[0]["kl"] == 0 < record.rows[1]["kl"]
    assert all(gradient.any() for gradient in record.gradients[1])
    assert ("aux_loss" in record.rows[0]) == (config is MIXTRAL)


def test_a_run_resumes_between_two_steps_on_one_rollout_without_sampling_again(tmp_path, path):
    def train(steps, seed, checkpoint=None, **changes):
        def counted(**arguments):
            calls.append(arguments["trainer_state"].global_step)
            return capitals(**arguments)

        calls = []
        torch.manual_seed(seed)
        settings = {"model_config": LLAMA, "num_iterations": 3, "beta": 0.1} | SIZE | PLAIN_SGD | changes
        module = GRPOModule(reward_funcs=counted, **settings)
        fit(tmp_path, module, GRPODataModule(path, max_length=64, batch_tokens=170), steps, checkpoint)
        module.trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.state_dict(), calls

    (unbroken, calls), _ = train(9, seed=0), train(4, seed=0)
    assert calls == [0, 3, 6]
    resumed, calls = train(9, seed=1, checkpoint=tmp_path / "4.ckpt")
    assert calls == [6]
    check_same_weights(resumed, unbroken, 0)
    assert torch.load(tmp_path / "9.ckpt")["lightning_llm"]["rollouts"] is None
    for name, value in (("temperature", 0.5), ("num_iterations", 2)):
        with pytest.raises(UserError, match=f"{name} was .* and is now {value}"):
            train(9, 0, tmp_path / "4.ckpt", **{name: value})


def test_a_run_keeps_sampled_completions_and_the_export_with_the_best_reward(tmp_path, path):
    module = GRPOModule(stopping_model(), **REWARDS, **SIZE)
    run = trainer(tmp_path, max_steps=1, callbacks=[RunFolder()])
    run.fit(module, GRPODataModule(path, val=path, tokenizer=BYTES, shuffle=False))
    best = json.loads((tmp_path / "best" / "best.json").read_text())
    assert best["val/loss"] == -float(run.callback_metrics["val/reward"]) < 0
    samples = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_bytes().splitlines()]
    assert [sample["prompt"] for sample in samples] == [RECORDS[0]["prompt"]] * 4
    rewards = torch.tensor([sample["reward"] for sample in samples])
    expected = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    assert [sample["advantage"] for sample in samples] == pytest.approx(expected.tolist(), abs=1e-4)


def test_completions_without_any_reward_are_counted_and_teach_nothing(tmp_path, path, capsys):
    def undecided(prompts):
        return [None] * len(prompts)

    module = GRPOModule(stopping_model(), reward_funcs=undecided, **SIZE)
    record = fit(tmp_path, module, GRPODataModule(path, tokenizer=BYTES), 1)
    assert record.rows[0]["rewards/undecided/missing"] == 1
    assert math.isnan(record.rows[0]["reward"])
    assert not any(gradient.any() for gradient in record.gradients[0])
    assert "undecided gave None for 100% of the completions" in capsys.readouterr().err


def test_a_faulty_reward_stops_the_run_and_names_the_records(tmp_path, path):
    module = GRPOModule(stopping_model(), reward_funcs=lambda prompts: 1 / 0, **SIZE)
    with pytest.raises(UserError, match=r"prompts.jsonl:1, .*ZeroDivisionError at .*test_grpo.py:\d+"):
        fit(tmp_path, module, GRPODataModule(path, tokenizer=BYTES, shuffle=False), 1)


def test_a_reward_is_never_copied_and_a_checkpoint_never_chooses_one(tmp_path, path):
    class Judge:
        lock = None

        def __call__(self, completion_ids):
            return [ids[0] for ids in completion_ids]

    (judge := Judge()).lock = threading.Lock()
    module = GRPOModule(model_config=LLAMA, reward_funcs=[judge], reward_weights=[2], **SIZE)
    assert fit(tmp_path, module, GRPODataModule(path), 1).rows[0]["rewards/Judge/mean"] > 0
    module.hparams["reward_funcs"] = "no_such_module.reward"
    module.trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = GRPOModule.load_from_checkpoint(tmp_path / "a.ckpt")
    check_same_weights(loaded.state_dict(), module.state_dict(), 0)
    with pytest.raises(UserError, match="reward_funcs is empty"):
        fit(tmp_path, loaded, GRPODataModule(path), 1)


def test_validation_alone_gives_the_same_reward_each_time(tmp_path, path):
    module, data = GRPOModule(stopping_model(), **REWARDS, **SIZE), GRPODataModule(val=path, tokenizer=BYTES)
    first, second = (trainer(tmp_path).validate(module, data, verbose=False)[0] for _ in range(2))
    assert first == second
    assert first["val/reward"] > 0


def test_data_that_does_not_fit_the_module_is_refused(tmp_path, path):
    chats = SFTDataModule(write_jsonl(tmp_path / "chats.jsonl", conversations(2)))
    with pytest.raises(UserError, match="Give it a GRPODataModule"):
        fit(tmp_path, GRPOModule(model_config=LLAMA, **REWARDS), chats, 1)
    with pytest.raises(UserError, match="cannot learn from the batches of GRPODataModule"):
        fit(tmp_path, SFTModule(model_config=LLAMA), GRPODataModule(path), 1)
    with pytest.raises(UserError, match=r"add up to 129, but .* only 128 positions"):
        fit(tmp_path, GRPOModule(model_config=WITH_DROPOUT, **REWARDS, **SIZE), GRPODataModule(path, max_length=122), 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_generations": 1}, "at least 2"),
        ({"num_iterations": 0}, "num_iterations is 0"),
        ({"temperature": 0}, "temperature is 0"),
        ({"top_p": 0}, "top_p is 0"),
        ({"top_k": -1}, "top_k is -1"),
        ({"loss_type": "drgrpo"}, "Did you mean dr_grpo"),
        ({"importance_sampling_level": "answer"}, "not one of token, sequence"),
        ({"delta": 1.1}, "above the highest ratio, 1.2"),
        ({"beta": -1}, "beta is -1"),
        ({"ref_model": "other"}, "beta is 0"),
        ({"reward_weights": [1]}, "must be 2 number"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(settings, message):
    with pytest.raises(UserError, match=message):
        GRPOModule(model_config=LLAMA, **REWARDS | settings)
