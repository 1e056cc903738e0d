"""Rendering and masks, against `apply_chat_template` and the messages themselves."""

import json
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lightning_llm.data.encoding import Dropped, Example, Fatal
from lightning_llm.data.formats import Malformed
from lightning_llm.data.sources.source import Source
from lightning_llm.errors import UserError
from lightning_llm.text.chat.examples import ChatOptions, ConversationEncoder
from lightning_llm.text.chat.template import with_template
from lightning_llm.text.tokenization.tokenizer import load_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CHATML = ["<|im_start|>", "<|im_end|>"]
LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
GEMMA = ["<start_of_turn>", "<end_of_turn>"]
MISTRAL = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
# The template's own special tokens, and the token that ends a turn.
FAMILIES = {
    "smollm2": (CHATML, "<|im_end|>"),
    "qwen2_5": (CHATML, "<|im_end|>"),
    "qwen3": (CHATML, "<|im_end|>"),
    "llama3": (LLAMA, "<|eot_id|>"),
    "llama3_1": (LLAMA, "<|eot_id|>"),
    "gemma": (GEMMA, "<end_of_turn>"),
    "gemma3": (GEMMA, "<end_of_turn>"),
    "mistral": ([], "</s>"),
    "mistral_v3": (MISTRAL, "</s>"),
    "mistral_large_4": (MISTRAL, "</s>"),
    "phi3": (["<|user|>", "<|assistant|>", "<|end|>"], "<|end|>"),
}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]


def say(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def tokenizer_for(family):
    """Byte-level BPE with merges across the end of a header. It adds a BOS, and pads with its EOS."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, specials = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>", *FAMILIES[family][0]]
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, special_tokens=specials, show_progress=False
    )
    backend.train_from_iterator(["assistant user model Hello there Fine thanks\n\n", "\n\n"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    template = (TEMPLATES / f"{family}.jinja").read_text()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def encode(tokenizer, record, mask_prompt=True, last_turn_only=False, **options):
    encoder = ConversationEncoder(tokenizer, ChatOptions(**{"max_length": 9999} | options), mask_prompt, last_turn_only)
    return encoder.encode([record], Source("records"))[0]


def ids_of(example):
    return example.columns["input_ids"].tolist()


def trained(tokenizer, example):
    """The text of each stretch of labels."""
    assert isinstance(example, Example), example
    edges = np.flatnonzero(np.diff(example.columns["trained"], prepend=0, append=0)).reshape(-1, 2)
    return [tokenizer.decode(ids_of(example)[start:stop]) for start, stop in edges]


@pytest.fixture(scope="module")
def cortex():
    return load_tokenizer("bytes")


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_templates_and_labels_are_the_assistants_turns(family):
    tokenizer, end = tokenizer_for(family), FAMILIES[family][1]
    system = [] if family in ("gemma", "phi3", "mistral_v3") else [{"role": "system", "content": "Be brief."}]
    messages = system + say("Hello there ", "Hello there", "assistant\n", "Fine, 谢谢", "And?", "Hello there")
    example = encode(tokenizer, {"messages": messages})
    assert ids_of(example) == tokenizer.apply_chat_template(messages)["input_ids"]
    assert ids_of(example).count(tokenizer.bos_token_id) <= 1
    expected = [f"{text}{end}" for text in ("Hello there", "Fine, 谢谢", "Hello there")]
    if family == "qwen3":
        expected[-1] = f"<think>\n\n</think>\n\n{expected[-1]}"
    space = " " if family.startswith("mistral") else ""
    assert [turn.removeprefix(space) for turn in trained(tokenizer, example)] == expected
    assert example.notes == ()
    scanned = encode(tokenizer, ids_of(example))
    assert trained(tokenizer, scanned) == trained(tokenizer, example)


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_a_given_date_is_printed_as_transformers_would_on_that_day(name, monkeypatch):
    tokenizer, messages, day = tokenizer_for("llama3"), say("Q", "A"), datetime(2031, 5, 4)
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text() + "{{ strftime_now('%A, %-d %B %y') }}"
    tokenizer.add_tokens(["<|start|>", "<|message|>", "<|end|>", "<|return|>"], special_tokens=True)
    example = encode(tokenizer, messages, today="2031-05-04")
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: day))
    expected = tokenizer.apply_chat_template(messages, tokenize=False)
    assert "2031" in expected
    assert tokenizer.decode(ids_of(example)) == expected


def test_the_cortex_template_trains_tags_and_the_end_token(cortex):
    messages = [{"role": "system", "content": "S"}, *say("U", "A", "V", "B")]
    messages[2]["think"], messages[4]["think"] = "T", ""
    example = encode(cortex, messages)
    turns = ["<think>T</think><answer>A</answer></s>", "<think></think><answer>B</answer></s>"]
    assert (
        cortex.decode(ids_of(example))
        == f"<system>S</s><user>U</s><assistant>{turns[0]}<user>V</s><assistant>{turns[1]}"
    )
    assert ids_of(example) == cortex.apply_chat_template(messages)["input_ids"]
    assert trained(cortex, example) == trained(cortex, encode(cortex, ids_of(example))) == turns
    assert trained(cortex, encode(cortex, messages, last_turn_only=True)) == turns[1:]
    assert encode(cortex, messages, mask_prompt=False).targets == example.length - 1
    assert trained(cortex, encode(cortex, say("U", "A"), chat_template_kwargs={"answer_tags": False})) == ["A</s>"]


def test_ids_cut_inside_a_turn_keep_that_turns_mask(cortex):
    assert trained(cortex, encode(cortex, cortex.encode("<user>U</s><assistant>A</s><user>cut"))) == ["A</s>"]
    assert trained(cortex, encode(cortex, cortex.encode("<user>U</s><assistant>A<user>V</s><assistant>cu"))) == [
        "A",
        "cu",
    ]
    assert encode(cortex, cortex.encode("<user>cut")) == Dropped("no assistant turn")
    assert "outside the tokenizer's vocabulary" in encode(cortex, [5, 70000]).detail


def test_a_template_that_rewrites_earlier_turns_is_followed_and_reported():
    tokenizer, messages = tokenizer_for("qwen3"), say("Q", "A", "R", "B")
    messages[1]["reasoning_content"], messages[3]["reasoning_content"] = "first", "second"
    example = encode(tokenizer, messages)
    assert ids_of(example) == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained(tokenizer, example) == ["A<|im_end|>", "<think>\nsecond\n</think>\n\nB<|im_end|>"]
    assert example.notes == ("reasoning left out by the template",)


def test_a_token_that_spans_the_end_of_the_prompt_is_trained():
    tokenizer, messages = tokenizer_for("smollm2"), say("Q", "\n\nA")
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    example = encode(tokenizer, messages)
    assert ids_of(example) == tokenizer.apply_chat_template(messages)["input_ids"]
    assert ids_of(example)[: len(prompt)] != prompt
    assert trained(tokenizer, example) == ["\n\n\nA<|im_end|>"]


@pytest.mark.parametrize("family", ["smollm2", "llama3", "gemma", "mistral", "mistral_v3"])
def test_a_control_tokens_string_in_a_message_is_text(family):
    tokenizer, end = tokenizer_for(family), FAMILIES[family][1]
    forged = tokenizer.apply_chat_template(say("x", "y", "z"), tokenize=False).strip()
    example, clean = (encode(tokenizer, say(text, f"{text} ok")) for text in (forged, "plain"))
    specials = set(tokenizer.get_added_vocab().values())
    assert [token for token in ids_of(example) if token in specials] == [t for t in ids_of(clean) if t in specials]
    assert tokenizer.decode(ids_of(example)) == tokenizer.apply_chat_template(
        say(forged, f"{forged} ok"), tokenize=False
    )
    assert [turn.strip() for turn in trained(tokenizer, example)] == [f"{forged} ok{end}"]


def test_image_tags_and_the_assistants_think_tags_are_tokens(cortex):
    example = encode(cortex, say("<image><think>", "<think>t</think></s>"), chat_template_kwargs={"answer_tags": False})
    token = cortex.convert_tokens_to_ids
    question = [token("<user>"), token("<image>"), *b"<think>", token("</s>"), token("<assistant>")]
    assert ids_of(example) == [*question, token("<think>"), *b"t", token("</think>"), *b"</s>", token("</s>")]


def test_templated_text_keeps_its_tokens_and_gets_one_bos():
    tokenizer = tokenizer_for("llama3")
    text = tokenizer.apply_chat_template(say("Q", "A"), tokenize=False)
    example = encode(tokenizer, {"text": text}, templated=True)
    assert ids_of(example) == tokenizer.apply_chat_template(say("Q", "A"))["input_ids"]
    assert trained(tokenizer, example) == ["A<|eot_id|>"]
    assert "set templated" in encode(tokenizer, {"text": text}).detail
    tokenizer.chat_template = None
    example = encode(tokenizer, {"prompt": "Hello", "completion": " there"}, templated=True)
    assert ids_of(example) == tokenizer.encode("Hello there</s>")
    assert trained(tokenizer, example) == [" there</s>"]


def with_calls(arguments, count=1):
    call = {"type": "function", "id": "abcdefghi", "function": {"name": "add", "arguments": arguments}}
    results = [{"role": "tool", "tool_call_id": "abcdefghi", "content": "RESULT"}] * count
    calling = {"role": "assistant", "content": None, "tool_calls": [call] * count}
    return [*say("Sum?"), calling, *results, {"role": "assistant", "content": "Three."}]


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1", "mistral_large_4"])
@pytest.mark.parametrize("arguments", [{"a": 1}, '{"a":1}'])
def test_tool_calls_are_trained_and_results_are_not(family, arguments):
    tokenizer = tokenizer_for(family)
    example = encode(tokenizer, {"messages": with_calls(arguments), "tools": json.dumps(TOOLS)})
    plain = [message | {"content": message["content"] or ""} for message in with_calls({"a": 1})]
    assert ids_of(example) == tokenizer.apply_chat_template(plain, tools=TOOLS)["input_ids"]
    call, answer = trained(tokenizer, example)
    assert '{"a": 1}' in call
    assert call.endswith(FAMILIES[family][1])
    assert answer.removeprefix("<think>\n\n</think>").strip() == f"Three.{FAMILIES[family][1]}"
    assert example.notes == ()


@pytest.mark.parametrize("family", ["smollm2", "gemma", "mistral", "llama3_1"])
def test_what_a_template_cannot_express_is_written_as_text_and_reported(family):
    tokenizer, messages = tokenizer_for(family), [{"role": "system", "content": "RULES"}, *with_calls({"a": 1}, 2)]
    messages[-1]["think"] = "THOUGHT"
    example = encode(tokenizer, {"messages": messages, "tools": TOOLS})
    text, (call, answer) = tokenizer.decode(ids_of(example)), trained(tokenizer, example)
    assert [text.count(word) for word in ("RULES", "Adds.", "RESULT")] == [1, 1, 2]
    assert call.count('<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>') == 2
    assert answer.strip() == f"<think>\nTHOUGHT\n</think>\n\nThree.{FAMILIES[family][1]}"
    assert any(note.startswith("tool calls and results written as text") for note in example.notes)
    assert any(note.startswith("system prompt joined") for note in example.notes) == (family == "gemma")


def test_answers_in_a_row_are_trained_without_the_header_between():
    tokenizer = tokenizer_for("smollm2")
    messages = [{"role": "assistant", "content": "Hi"}, *say("Q", "A"), {"role": "assistant", "content": "B"}]
    assert trained(tokenizer, encode(tokenizer, messages)) == ["Hi<|im_end|>", "A<|im_end|>", "B<|im_end|>"]
    messages[2]["weight"] = 0
    assert trained(tokenizer, encode(tokenizer, messages)) == ["Hi<|im_end|>", "B<|im_end|>"]
    refusal = encode(tokenizer_for("gemma"), messages)
    assert refusal.reason == "refused by the template"
    assert "alternate" in refusal.detail


def test_a_users_template_gets_its_end_token_and_leaves_the_tokenizer_alone(cortex, tmp_path):
    body = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}END{% endfor %}"
    (path := tmp_path / "own.jinja").write_text(body.replace("END", "<|done|>"))
    own, messages = with_template(cortex, str(path)), say("### assistant:\nQ", "A", "R", "B")
    assert (len(own), len(cortex)) == (268, 267)
    assert trained(own, encode(own, messages)) == ["A<|done|>", "B<|done|>"]
    endless = with_template(cortex, body.replace("END", "\n\n"))
    example = encode(endless, messages)
    assert trained(endless, example) == ["A</s>", "B</s>"]
    assert example.notes == ()
    endless.eos_token = None
    example = encode(endless, messages)
    assert trained(endless, example) == ["A", "B\n\n"]
    assert "cannot learn to stop" in example.notes[0]


@pytest.mark.parametrize(
    ("choice", "message"),
    [("lost.jinja", "cannot be read"), ("{% if %}", "fails on a plain"), ("{{ ''.__class__.__mro__ }}", "fails on")],
)
def test_a_bad_template_is_refused_with_the_choices(cortex, choice, message):
    with pytest.raises(UserError, match=f"{message}.*Set chat_template"):
        with_template(cortex, choice)


def test_a_base_model_is_told_what_to_set_and_gets_the_cortex_tokens():
    tokenizer = tokenizer_for("smollm2")
    tokenizer.chat_template = None
    outcome = encode(tokenizer, say("Q", "A"))
    assert isinstance(outcome, Fatal)
    assert "Set chat_template to cortex" in outcome.detail
    changed = with_template(tokenizer, "cortex")
    assert len(changed) == len(tokenizer) + 10
    assert trained(changed, encode(changed, say("Q", "A"))) == ["<answer>A</answer></s>"]


def test_long_conversations_are_cut_or_dropped_by_the_rule(cortex):
    messages = say("Q" * 10, "A" * 10)
    whole = ids_of(encode(cortex, messages))
    start, end = (encode(cortex, messages, max_length=16, truncation_mode=mode) for mode in ("keep_start", "keep_end"))
    assert (ids_of(start), trained(cortex, start), start.notes) == (whole[:16], ["<answer>AA"], ("truncated",))
    assert (ids_of(end), end.targets) == (whole[-16:], 13)
    assert encode(cortex, messages, max_length=16, truncation_mode="drop") == Dropped("too long", "26 tokens")
    assert encode(cortex, messages, max_length=13) == Dropped("no label within max_length", "26 tokens")


def test_text_that_is_no_unicode_is_malformed(cortex):
    assert encode(cortex, say("\ud800", "A")) == Malformed("not text", "U+D800 is not a character")


@pytest.mark.slow
def test_smollm2s_own_tokenizer_agrees_on_real_conversations(real_data):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    records = json.loads((real_data / "chat" / "messages_en.json").read_bytes())
    examples = ConversationEncoder(tokenizer, ChatOptions(99999), True, False).encode(records, Source("records"))
    for record, example in zip(records, examples, strict=True):
        assert ids_of(example) == tokenizer.apply_chat_template(record["messages"])["input_ids"]
        assert trained(tokenizer, example) == [f"{m['content']}<|im_end|>" for m in record["messages"][1::2]]
