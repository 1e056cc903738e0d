"""The lines before an export's chat template, by which any program writes a conversation as training did.

They give the variables their trained values, and say in Jinja what `adapting` and `ChatTemplate.text` say in Python.
"""

from collections.abc import Iterator, Mapping
from string import Template
from typing import Any

from transformers import PreTrainedTokenizerBase

from lightning_llm.text.chat.template import REWRITING_BEGINS, REWRITING_ENDS, ChatTemplate, without_rewriting

_ALWAYS_GIVEN = ("messages", "tools", "add_generation_prompt", "chat_template")
_IMAGE_PART = "<|image part|>"

_TEXT_OF = Template("""\
{%- macro text_of_message(message) %}
    {%- if message.content is string %}{{ message.content }}$parts
    {%- elif message.content %}{{ message.content | tojson(separators=(",", ":")) }}
    {%- endif %}
{%- endmacro %}""")
_OF_PARTS = Template("""
    {%- elif message.content and message.content is not mapping %}
        {%- for part in message.content %}{{ $image if "image" in part.type else part.text }}{% endfor %}""")

_EACH = Template("""\
{%- set rewritten = namespace(messages=[], was_moved=false) %}
{%- for message in messages %}
$body
    {%- set rewritten.messages = rewritten.messages + [message] %}
{%- endfor %}
{%- set messages = rewritten.messages %}""")

_AS_STRING = """\
    {%- set message = dict(message, content=text_of_message(message)) %}"""

_TOOLS = r"""{%- if tools %}
    {%- set listing = namespace(text="You can call these tools:\n<tools>\n") %}
    {%- for tool in tools %}
        {%- set wrapped = tool if "function" in tool else {"type": "function", "function": tool} %}
        {%- set listing.text = listing.text ~ wrapped | tojson ~ "\n" %}
    {%- endfor %}
    {%- set has_system = messages[0].role == "system" %}
    {%- set listing.text = (text_of_message(messages[0]) ~ "\n\n" if has_system else "") ~ listing.text ~ "</tools>" %}
    {%- set messages = [{"role": "system", "content": listing.text.lstrip()}] + messages[1 if has_system else 0:] %}
    {%- set tools = none %}
{%- endif %}"""

_CALLS = r"""    {%- if message.tool_calls %}
        {%- set said = namespace(text=text_of_message(message)) %}
        {%- for call in message.tool_calls %}
            {%- set function = call.function or call %}
            {%- set given = function.arguments or {} %}
            {%- set said.text = said.text ~ ("\n" if said.text else "")
                ~ '<tool_call>\n{"name": ' ~ function.name | tojson
                ~ ', "arguments": ' ~ (given if given is string else given | tojson) ~ "}\n</tool_call>" %}
        {%- endfor %}
        {%- set message = dict(message.items() | rejectattr("0", "eq", "tool_calls") | list, content=said.text) %}
    {%- endif %}"""

_IF_SEVERAL_CALLS = """\
{%- if messages | selectattr("tool_calls") | map(attribute="tool_calls") | map("length") | select("gt", 1) | list %}"""

_REASONING = r"""    {%- set thought = message.think or message.reasoning_content
        or message.reasoning or message.thinking %}
    {%- if thought %}
        {%- set message = dict(message.items() | selectattr("0", "in", ["role", "name", "tool_calls"]) | list,
            content="<think>\n" ~ thought.strip() ~ "\n</think>\n\n" ~ text_of_message(message)) %}
    {%- endif %}"""

_AS_USER = Template("""\
    {%- set is_moved = message.role == $role %}
    {%- if is_moved %}
        {%- set message = {"role": "user", "content": $before ~ text_of_message(message) ~ $after} %}
    {%- endif %}
    {%- set last = rewritten.messages[-1] if rewritten.messages else {} %}
    {%- if (is_moved or rewritten.was_moved) and last.role == "user" and message.role == "user" %}
        {%- set texts = [text_of_message(last), text_of_message(message)] %}
        {%- set message = dict(message, content=texts | select | join($separator)) %}
        {%- set rewritten.messages = rewritten.messages[:-1] %}
    {%- endif %}
    {%- set rewritten.was_moved = is_moved %}""")

_CLOSING = Template("""\
    {%- if message.role == "assistant" and not message.tool_calls %}
        {%- set message = dict(message, content=text_of_message(message) ~ $closing) %}
    {%- endif %}""")

_AS_PARTS = Template("""\
    {%- if message.content is string and ($always or $image in message.content) %}
        {%- set content = namespace(parts=[]) %}
        {%- for text in message.content.split($image) %}
            {%- set content.parts = content.parts + ([] if loop.first else [{"type": "image"}])
                + ([{"type": "text", "text": text}] if text or not message.content else []) %}
        {%- endfor %}
        {%- set message = dict(message, content=content.parts) %}
    {%- endif %}""")


def as_trained(
    tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any], has_adapted: bool, image_token: str | None = None
) -> str | dict[str, str]:
    """The tokenizer's template or templates, for an export. They stay as they are if training took them so.

    `image_token` is that of a model that sees images.
    """
    has_adapted = has_adapted or REWRITING_BEGINS.strip() in str(tokenizer.chat_template)
    steps = "\n".join(_rewriting(ChatTemplate(tokenizer, dict(variables)), has_adapted, image_token))
    preamble = "".join(_defaults(variables, tokenizer.special_tokens_map | {"documents": None}))
    preamble += f"{REWRITING_BEGINS}{steps}\n{REWRITING_ENDS}" if steps else ""
    own: Any = tokenizer.chat_template
    if chosen := variables.get("chat_template"):
        own = tokenizer.get_chat_template(chosen)
    if isinstance(own, str):
        return preamble + without_rewriting(own)
    return {name: preamble + without_rewriting(text) for name, text in own.items()}


def _defaults(variables: Mapping[str, Any], supplied: Mapping[str, Any]) -> Iterator[str]:
    """A caller's own value still wins, unless it is the one that transformers has `supplied`."""
    for name, value in variables.items():
        if name.isidentifier() and name not in _ALWAYS_GIVEN:
            is_unset = f"{name} == {supplied[name]!r}" if name in supplied else f"{name} is not defined"
            yield f"{{%- if {is_unset} %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"


def _adapting(template: ChatTemplate) -> list[str]:
    steps = [_TOOLS] * (not template.writes_tools)
    calls = [_each(_CALLS), _as_user("tool", "<tool_response>\n", "\n</tool_response>", "\n")]
    if template.call_style is None:
        steps += calls
    elif not template.writes_several_calls:
        steps += [_IF_SEVERAL_CALLS, *calls, "{%- endif %}"]
    steps += [_each(_REASONING)] * (not template.writes_reasoning)
    return steps + [_as_user("system", "", "", "\n\n")] * (not template.writes_system)


def _rewriting(template: ChatTemplate, has_adapted: bool, image_token: str | None) -> list[str]:
    flattens = image_token is not None and not template.takes_parts
    steps = [_each(_AS_STRING)] * flattens + _adapting(template) * has_adapted
    steps += [_each(_CLOSING.substitute(closing=repr(template.closing)))] * bool(template.closing)
    if not steps:
        return []
    image = repr(image_token if flattens else _IMAGE_PART)
    # A server may take a loop over parts for a sign that the whole template wants them.
    parts = _OF_PARTS.substitute(image=image) if flattens or template.takes_parts else ""
    steps += [_each(_AS_PARTS.substitute(always=template.in_parts, image=image))] * template.takes_parts
    return [_TEXT_OF.substitute(parts=parts), *steps]


def _each(body: str) -> str:
    return _EACH.substitute(body=body)


def _as_user(role: str, before: str, after: str, separator: str) -> str:
    return _each(
        _AS_USER.substitute(role=repr(role), before=repr(before), after=repr(after), separator=repr(separator))
    )
