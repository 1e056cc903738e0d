"""What `compat/jsonargparse.py` relies on."""

from typing import TypedDict

import pytest
from jsonargparse import ArgumentParser

from lightning_llm.compat.jsonargparse import Unpack, actions_of, options_of


class Shared(TypedDict, total=False):
    rate: float


class Base:
    """A base.

    Args:
        rate: The peak rate.
    """

    def __init__(self, *, rate: float = 0.5): ...


class Task(Base):
    def __init__(self, *, beta: int | None = None, **kwargs: Unpack[Shared]):
        super().__init__(**kwargs)


@pytest.fixture
def parser():
    parser = ArgumentParser()
    parser.add_class_arguments(Task, "task")
    parser.add_subclass_arguments(Base, "model")
    return parser


def test_an_inherited_option_keeps_its_default_and_its_help(parser):
    (rate,) = (action for action in actions_of(parser) if action.dest == "task.rate")
    assert (rate.default, rate.help) == (0.5, "The peak rate.")


def test_options_come_with_their_types(parser):
    assert options_of(parser) == {"task": {"beta": int | None, "rate": float}, "model": Base | None}
