from pathlib import Path

import pytest

from lightning_llm import DPOModule, GRPOModule, SFTModule, UserError, length_reward
from lightning_llm.demos import models as demo

REWARDED = {"reward_funcs": [length_reward]}


@pytest.fixture
def trained(monkeypatch):
    names = []

    def train(name, folder):
        names.append(name)
        folder.mkdir(exist_ok=True)

    monkeypatch.setattr(demo, "_train", train)
    return names


@pytest.mark.parametrize(
    ("task", "others", "wrong"),
    [
        (SFTModule, {}, {"schedule": "cosin"}),
        (SFTModule, {}, {"sample_max_new_tokens": 0}),
        (SFTModule, {}, {"model_kwargs": {"dtpye": "float32"}}),
        (DPOModule, {}, {"loss_type": "sigmod"}),
        (GRPOModule, REWARDED, {"num_generations": 1}),
        (GRPOModule, REWARDED, {"top_p": 2}),
        (GRPOModule, REWARDED, {"epsilon": -1}),
    ],
)
def test_a_wrong_setting_is_refused_before_a_demo_model_trains(trained, task, others, wrong):
    with pytest.raises(UserError, match=next(iter(wrong))):
        task("demo://novice", **others, **wrong)
    assert trained == []


def test_a_demo_model_trains_once_and_not_in_a_constructor(trained):
    modules = [SFTModule("demo://novice") for _ in range(2)]
    assert trained == []
    for module in modules:
        module.setup("fit")
    assert trained == ["demo://novice"]
    assert Path(demo.with_demo_folder("demo://novice")).is_dir()
