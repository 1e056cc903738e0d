"""The cache of a task of one's own is used again only while its `encode` gives the same."""

import os
import subprocess
import sys
from importlib import import_module, invalidate_caches
from pathlib import Path

import pytest

from lightning_llm.core.datamodule.overrides import OverrideEncoder
from tests.harness.tiny import write_jsonl

TASK = """
import functools, os, re, threading
from dataclasses import dataclass
from pathlib import Path
import numpy as np, torch
from lightning_llm import TaskDataModule
{outside}
class Task(TaskDataModule):
    def encode(self, record):
        return dict(input_ids=[int({value})])
    {inside}
"""
# What stands outside the class, the expression that gives the id, and what stands inside. Each has an N that changes.
DEPENDENCIES = {
    "a global": ("LIMIT = N", "LIMIT", ""),
    "a helper's helper": ("def inner(): return N\ndef outer(): return inner()", "outer()", ""),
    "a default": ("def helper(n=N): return n", "helper()", ""),
    "a closure": ("def make(n): return lambda: n\nhelper = make(N)", "helper()", ""),
    "a comprehension": ("LIMIT = N", "sum(LIMIT for _ in 'a')", ""),
    "a cached helper": ("@functools.cache\ndef helper(): return N", "helper()", ""),
    "a decorated helper": ("@torch.no_grad()\ndef helper(): return N", "helper()", ""),
    "a partial": ("helper = functools.partial(max, N, 0)", "helper()", ""),
    "a set": ("WORDS = {'a', 'b', 'cN'}", "max(WORDS)[1]", ""),
    "a pattern": ("WORD = re.compile('N')", "WORD.search('12')[0]", ""),
    "arrays": ("TABLE = np.array([N]), torch.tensor([0])", "TABLE[0][0] + TABLE[1][0]", ""),
    "an object": ("@dataclass\nclass Rule:\n    n: int\nRULE = Rule(N)", "RULE.n", ""),
    "an object's method": ("class Rule:\n    def __call__(self): return N\nRULE = Rule()", "RULE()", ""),
    "another module": ("import beside", "beside.helper()", ""),
    "an import in a function": ("def helper():\n    from beside import LIMIT\n    return LIMIT", "helper()", ""),
    "a method": ("", "self.helper()", "def helper(self): return N"),
    "a class attribute": ("", "self.limit", "limit = N"),
    "an attribute by name": ("", "getattr(self, 'li' + 'mit'.lower())", "limit = N"),
    "a private attribute": ("", "self._n[0]", "def setup(self, stage): super().setup(stage); self._n = [N]"),
    "a property that reads a file": ("", "self.n", "n = functools.cached_property(lambda _: Path('n').read_text())"),
}
UNKNOWABLE = {
    "a file": ("", "Path('n').read_text()", ""),
    "the environment": ("", "os.environ['LIMIT']", ""),
    "what pickle refuses": ("LOCAL = threading.local()\nLOCAL.n = N", "LOCAL.n", ""),
}


@pytest.fixture
def first_id(tmp_path, monkeypatch):
    """Writes the task anew, imports it as a new process would, and trains on it."""

    def first_id(case, number, comment=""):
        outside, value, inside = (part.replace("N", str(number)) for part in case)
        (tmp_path / "edited_task.py").write_text(TASK.format(outside=outside + comment, value=value, inside=inside))
        (tmp_path / "beside.py").write_text(f"LIMIT = {number}\ndef helper(): return LIMIT")
        (tmp_path / "n").write_text(str(number))
        monkeypatch.setenv("LIMIT", str(number))
        for name in ("edited_task", "beside"):
            sys.modules.pop(name, None)
        invalidate_caches()
        data = import_module("edited_task").Task("a.jsonl", tokenizer="bytes")
        data.setup("fit")
        return next(iter(data.train_dataloader()))["input_ids"].item()

    write_jsonl(tmp_path / "a.jsonl", ["text"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return first_id


@pytest.mark.parametrize("case", DEPENDENCIES.values(), ids=DEPENDENCIES)
def test_a_change_to_what_encode_uses_is_noticed_and_a_comment_is_no_change(first_id, case, monkeypatch):
    assert [first_id(case, number) for number in (1, 2)] == [1, 2]
    monkeypatch.setattr(OverrideEncoder, "encode", lambda *_: pytest.fail("the cache was not used"))
    assert first_id(case, 1, "\n# A comment.") == 1


@pytest.mark.parametrize("case", UNKNOWABLE.values(), ids=UNKNOWABLE)
def test_an_encode_that_cannot_be_watched_is_run_again_and_says_so(first_id, case, capsys):
    assert [first_id(case, number) for number in (1, 2)] == [1, 2]
    assert capsys.readouterr().err.count("so each run prepares its data anew") == 2


@pytest.mark.slow
def test_another_process_uses_the_same_cache(first_id, tmp_path):
    case = (
        "WORDS = {*'abcdefg', 'hN'}\nclass Rule:\n    n = {1.5, 'x'}",
        "len(WORDS) + ('a' in {'a', 'b'}) + len(Rule.n)",
        "",
    )
    assert first_id(case, 1) == 11
    program = "import edited_task; edited_task.Task('a.jsonl', tokenizer='bytes').report()"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=120)
    assert len(list(Path(os.environ["LIGHTNING_LLM_CACHE"]).rglob("*.arrow"))) == 1
