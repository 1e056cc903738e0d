"""A chat template can run no code, and one that would take the machine is stopped."""

import os
import signal
import sys

import pytest
from torch.utils.data import DataLoader

from lightning_llm import SFTDataModule, UserError
from lightning_llm.text.chat import examples as chat
from lightning_llm.text.chat import sandbox
from lightning_llm.text.chat.template import with_template
from lightning_llm.text.tokenization.tokenizer import CORTEX_TEMPLATE, load_tokenizer
from tests.harness.tiny import write_jsonl

pytestmark = [pytest.mark.timeout(120), pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")]

FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(autouse=True)
def small_allowance(monkeypatch):
    monkeypatch.setattr(sandbox, "ALLOWANCE", sandbox.ALLOWANCE._replace(seconds=0.5, memory=50_000_000))


def echo(text):
    return sandbox.render("{{ messages[0].content }}", [{"content": text}], {})


@pytest.mark.parametrize(
    "attack",
    [
        "{{ cycler.__init__.__globals__.os.mkdir(path) }}",
        "{{ lipsum['__globals__']['os'].mkdir(path) }}",
        "{{ (raise_exception|attr('__globals__')).__builtins__.open(path, 'w') }}",
        "{{ '{0.__init__.__globals__[os].environ}'.format(cycler) }}",
        "{% include '/etc/hostname' %}",
    ],
)
def test_a_template_reaches_neither_python_nor_a_file(tmp_path, attack):
    with pytest.raises(UserError, match="fails on a plain conversation"):
        with_template(load_tokenizer("bytes"), CORTEX_TEMPLATE + attack, {"path": str(tmp_path / "ran")})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("attack", "cause"),
    [
        (FOR_EVER, "does not finish"),
        ("{{ 9 ** (9 ** 9) }}", "does not finish"),
        ("{{ 'a' * 10 ** 11 }}", "MB of memory"),
        ("{{ 'a'|center(10 ** 11) }}", "MB of memory"),
        ("{% set n = namespace(a='a') %}{% for _ in range(99) %}{% set n.a = n.a ~ n.a %}{% endfor %}", "MB of memory"),
        ("{{ 'a' * 10 ** 6 }}", "writes 1,000,"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        pytest.param("{{ ([[0]] * 10 ** 6)|sum(start=[]) }}", "does not finish", marks=pytest.mark.slow),
    ],
)
def test_a_template_that_would_take_the_machine_is_refused_and_the_next_one_works(attack, cause):
    with pytest.raises(UserError, match=cause):
        with_template(load_tokenizer("bytes"), CORTEX_TEMPLATE + attack)
    assert echo("fine") == "fine"


def test_a_loop_that_only_some_records_set_off_stops_the_run_at_the_first(tmp_path, monkeypatch):
    template = CORTEX_TEMPLATE + "{% if messages[0].content == 'now' %}" + FOR_EVER + "{% endif %}"
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": text, "answer": "a"} for text in ["fine", *["now"] * 9]])
    read, original = [], chat.read_dialogue
    monkeypatch.setattr(chat, "read_dialogue", lambda *given: read.append(given) or original(*given))
    with pytest.raises(UserError, match=r"a\.jsonl:2: The chat template does not finish"):
        SFTDataModule(path, tokenizer="bytes", chat_template=template).report()
    assert len(read) == 2


def test_the_allowance_grows_with_the_conversation():
    assert echo("word " * 6_000_000) == "word " * 6_000_000


def test_a_schedulers_notice_does_not_end_the_child():
    echo("started")
    process = sandbox._children[os.getpid()]._process
    for notice in (signal.SIGUSR1, signal.SIGTERM):
        process.send_signal(notice)
    assert echo("still") == "still"
    assert process.poll() is None


@pytest.mark.slow
def test_forked_workers_do_not_share_their_parents_child():
    texts = [echo("first"), *map(str, range(200))]
    loader = DataLoader(texts, None, collate_fn=echo, num_workers=2, timeout=60, multiprocessing_context="fork")
    assert list(loader) == texts
    assert echo("last") == "last"


def test_a_template_file_may_come_from_windows(tmp_path):
    (tmp_path / "a.jinja").write_bytes(CORTEX_TEMPLATE.replace("\n", "\r\n").encode("utf-16"))
    assert with_template(load_tokenizer("bytes"), str(tmp_path / "a.jinja")).chat_template == CORTEX_TEMPLATE


def test_a_template_whose_name_would_be_saved_outside_the_export_is_refused(tmp_path):
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = {"default": CORTEX_TEMPLATE, "../../outside": ""}
    tokenizer.save_pretrained(tmp_path, save_jinja_files=False)
    with pytest.raises(UserError, match="whose name is a path"):
        load_tokenizer(tmp_path)
