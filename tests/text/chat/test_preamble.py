"""An export's template under plain `apply_chat_template`, against the ids that training makes of the same record."""

import copy

import pytest

from lightning_llm.data.encoding import Example
from lightning_llm.text.chat.preamble import as_trained
from lightning_llm.text.tokenization.tokenizer import load_tokenizer
from tests.text.chat.test_examples import FAMILIES, TEMPLATES, TOOLS, encode, ids_of, say, tokenizer_for, trained


def call(**arguments):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}}


def with_results(*calls, said=""):
    results = [{"role": "tool", "content": f"{number} é"} for number in range(len(calls))]
    return [
        *say("Add."),
        {"role": "assistant", "content": said, "tool_calls": list(calls)},
        *results,
        say("", "Two.")[1],
    ]


SYSTEM = [{"role": "system", "content": "Be brief."}]
RECORDS = [
    {"messages": say("Hello", "Fine", "And?", "No")},
    {"messages": SYSTEM + say("Hello", "Fine")},
    {"messages": say("Hello", "Fine"), "tools": TOOLS},
    {"messages": SYSTEM + with_results(call(a=1, b="<é>")), "tools": TOOLS * 2},
    {"messages": with_results(call(a=1), call(), said="At once.") + say("More?", "No"), "tools": TOOLS},
    {"messages": [*say("Why?"), {"role": "assistant", "content": "So.", "reasoning_content": " Hm. "}]},
]
# Mistral's templates write calls themselves, and demand their ids of any caller.
NAMES = sorted({*FAMILIES, "cortex", "llava_next", "smolvlm", "cohere", "phi4"} - {"mistral_v3", "mistral_large_4"})


def tokenizer_with(name):
    if name == "cortex":
        return load_tokenizer("bytes")
    tokenizer = tokenizer_for(name if name in FAMILIES else "smollm2")
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    return tokenizer


def exported(tokenizer, variables=None):
    export = copy.deepcopy(tokenizer)
    export.chat_template = as_trained(tokenizer, variables or {}, has_adapted=True)
    return export


@pytest.mark.parametrize("name", NAMES)
def test_transformers_and_the_next_stage_give_the_ids_of_training(name):
    tokenizer = tokenizer_with(name)
    export = exported(tokenizer)
    assert as_trained(export, {}, has_adapted=False) == export.chat_template
    for record in RECORDS[:-1] if name == "cortex" else RECORDS:
        example = encode(tokenizer, record)
        assert isinstance(example, Example), example
        text = export.apply_chat_template(record["messages"], tools=record.get("tools"), tokenize=False)
        assert text == tokenizer.decode(ids_of(example))
        again = encode(export, record)
        assert (ids_of(again), trained(export, again)) == (ids_of(example), trained(tokenizer, example))
        assert again.notes == example.notes


def test_a_template_that_took_every_conversation_as_it_was_stays_as_it_is():
    tokenizer = tokenizer_with("smollm2")
    assert as_trained(tokenizer, {}, has_adapted=False) == tokenizer.chat_template


def test_variables_are_defaults_that_a_caller_or_a_later_stage_overrides():
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = (
        "\n {% macro show() %}{{ [mood, depth, eos_token] | tojson }}{% endmacro %}{{ show() }}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    )
    variables = {"mood": "a \"%}\" 'é'\\\n😀", "depth": {"x": [1, 0.5, None, False]}, "eos_token": "!"}
    first = exported(tokenizer, variables)
    second = exported(first, {"mood": "calm"})

    def text(tokenizer, **given):
        return tokenizer.apply_chat_template(say("Q", "A"), tokenize=False, **given)

    assert text(first) == text(tokenizer, **variables)
    assert text(second) == text(first, mood="calm") == text(tokenizer, **variables | {"mood": "calm"})
    assert first.decode(ids_of(encode(first, say("Q", "A")))) == text(first)


def test_images_keep_their_place_in_a_message_that_is_rewritten():
    tokenizer = tokenizer_with("gemma3")
    tokenizer.chat_template = "{{ raise_exception('no') if messages[0].role == 'system' }}" + tokenizer.chat_template
    parts = [{"type": "text", "text": "See"}, {"type": "image"}, {"type": "text", "text": "this."}]
    joined = [parts[0] | {"text": "Be brief.\n\nSee"}, *parts[1:]]
    found = exported(tokenizer).apply_chat_template([*SYSTEM, {"role": "user", "content": parts}], tokenize=False)
    assert found == tokenizer.apply_chat_template([{"role": "user", "content": joined}], tokenize=False)


def test_a_template_of_strings_is_given_the_parts_that_an_image_pipeline_sends():
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = as_trained(tokenizer, {}, False, "<image>")
    asked = [{"role": "user", "content": [{"type": "image", "url": "a.png"}, {"type": "text", "text": "What?"}]}]
    assert tokenizer.apply_chat_template(asked, tokenize=False) == "<user><image>What?</s>"
