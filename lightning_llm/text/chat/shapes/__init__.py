"""The shapes that well-known datasets and providers have, each rewritten into one that `conversations` reads."""

from typing import Any

from lightning_llm.data.formats.records import Row
from lightning_llm.data.sources.source import Source, preferred
from lightning_llm.text.chat import conversations
from lightning_llm.text.chat.conversations import ANSWERS, DIALOGUES, QUESTIONS
from lightning_llm.text.chat.shapes import cells, problems, providers, tool_calls, transcripts
from lightning_llm.text.fields import folded, starts_as_ids

FIELDS = (*conversations.FIELDS, *providers.FIELDS, *problems.FIELDS, *transcripts.FIELDS, *tool_calls.FIELDS)

_OF_STRUCTURE = (providers.from_openai_preference, providers.from_gemini, providers.from_anthropic)
_OF_TEXT = (transcripts.from_hh_rlhf, transcripts.from_glaive, tool_calls.from_hermes)
_OF_NAMES = (tool_calls.from_xlam, problems.from_solution, problems.from_verl)


def standard(record: Any, source: Source, templated: bool) -> Any:
    """Each rewrite leaves a record of any other shape as it is. Text that is `templated` is never taken apart."""
    if not isinstance(record, dict | list) or starts_as_ids(record):
        return record
    fields = folded(record) if isinstance(record, dict) else {"messages": record}
    if source.columns:
        fields = _without_rivals(fields, source)
    fields = cells.from_text(cells.without_filling(fields, isinstance(record, Row)))
    for rewrite in (*_OF_STRUCTURE, *(() if templated else _OF_TEXT), *_OF_NAMES):
        fields = rewrite(fields)
    return fields


def _without_rivals(fields: dict[str, Any], source: Source) -> dict[str, Any]:
    """A field that `columns` has chosen comes before any other that could stand in its place."""
    main = tuple(name for name in QUESTIONS if name != "input")
    for names in (ANSWERS, (*DIALOGUES, *main)):
        if fields.keys() & (chosen := preferred(source, names)):
            fields = {name: value for name, value in fields.items() if name in chosen or name not in names}
    return fields
