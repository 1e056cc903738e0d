import json

import pytest

from tests.compatibility.interface import SNAPSHOT, _constructor, breaks, current


def test_nothing_public_is_removed_or_changed():
    assert breaks(json.loads(SNAPSHOT.read_bytes()), current()) == []


def test_the_speech_dataset_has_the_options_of_its_datamodule():
    dataset, module = (json.loads(SNAPSHOT.read_bytes())[name].items() for name in ("ASRDataset", "ASRDataModule"))
    own = {"train", "val", "test", "val_size", "num_workers", "tokenizer", "normalize"}
    assert {name for name, _ in module - dataset} == own


class Base:
    def __init__(self, *, seed=0): ...


def signature_of(init):
    return {"Task": _constructor([type("Task", (Base,), {"__init__": init}), Base])}


@pytest.mark.parametrize(
    ("init", "is_compatible"),
    [
        (lambda self, train, size=1, *, mode="a", new=None, **kwargs: None, True),
        (lambda self, train=None, size=1, mode="a", *, seed=0: None, True),
        (lambda self, train, size=1, *, mode="a", new, **kwargs: None, False),
        (lambda self, train, new=None, size=1, *, mode="a", **kwargs: None, False),
        (lambda self, train, *, size=1, mode="a", **kwargs: None, False),
        (lambda self, train, size=2, *, mode="a", **kwargs: None, False),
        (lambda self, train, size=1, *, kind="a", **kwargs: None, False),
        (lambda self, train, size=1, *, mode="a": None, False),
    ],
)
def test_only_what_would_break_a_caller_fails_the_snapshot(init, is_compatible):
    before = signature_of(lambda self, train, size=1, *, mode="a", **kwargs: None)
    assert (breaks(before, signature_of(init)) == []) == is_compatible
    assert breaks(before, {}) == ["Task is gone"]
