import math

import pytest
import torch
import transformers

from lightning_llm import UserError
from lightning_llm.core.module.schedules import Schedule


def factors(name, warmup=0, floor=0.0, decay_share=0.1, total=10):
    return [Schedule(name, warmup, floor, decay_share).factor(step, total) for step in range(total)]


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("constant", "constant_with_warmup", {}),
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("inverse_sqrt", "inverse_sqrt", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 10, "decay_type": "linear"}),
    ],
)
def test_after_the_warm_up_each_schedule_is_that_of_transformers(name, theirs, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (factor,) = transformers.get_scheduler(theirs, optimizer, 8, 50, options).lr_lambdas
    assert factors(name, 8, decay_share=0.2, total=50)[8:] == pytest.approx([factor(step) for step in range(8, 50)])


def test_the_warm_up_wastes_no_step_and_may_be_a_share():
    assert factors("constant", 4)[:5] == factors("constant", 0.4)[:5] == [0.25, 0.5, 0.75, 1, 1]


def test_a_decay_ends_on_the_floor():
    assert factors("linear", floor=0.5, total=4) == [1, 0.875, 0.75, 0.625]
    assert Schedule("cosine", 0, 0.1, 0.1).factor(15, 10) == pytest.approx(0.1)
    assert Schedule("inverse_sqrt", 1, 0.1, 0.1).factor(10_000, math.inf) == 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cosin", 0, 0, 0), "Did you mean cosine"),
        (("wsd", -1, 0, 0), "warmup_steps"),
        (("wsd", 0, 0, 2), "decay_share"),
    ],
)
def test_wrong_settings_are_refused_by_name(arguments, message):
    with pytest.raises(UserError, match=message):
        Schedule(*arguments)
