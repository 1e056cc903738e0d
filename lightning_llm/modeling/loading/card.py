"""An export's model card, with the Hub's metadata. It names no place on a disk, no address and no secret."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from lightning_llm.console import printable

Facts = dict[str, Any]
"""What is known of a training, as plain values: its `module`, `base_model`, `settings`, `data`, `step` and `metrics`.

An export adds its `library`, `pipeline`, whether it `is_adapter`, and any `scores`.
"""

_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_WORD = re.compile(r"[\w.+-]{1,60}")
_SECRET = re.compile("token|secret|passw|key|auth|credential", re.IGNORECASE)
_MARKUP = re.compile(r"[!-/:-@\[-`{-~]")


def hub_name(name: object) -> str | None:
    """`name`, unless it is anything but that of a repository on the Hub."""
    return name if isinstance(name, str) and _HUB_NAME.fullmatch(name) and not Path(name).parent.exists() else None


def public(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are numbers, switches or single words, with those of nested ones under dotted names."""
    return dict(_public(settings, ""))


def card_of(facts: Facts) -> str:
    metadata = yaml.safe_dump({k: v for k, v in _metadata(facts).items() if v}, sort_keys=False, allow_unicode=True)
    return "\n\n".join([f"---\n{metadata}---", *_sections(facts)]) + "\n"


def _public(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        items = value if isinstance(value, list | tuple) else [value]
        if isinstance(value, Mapping):
            yield from _public(value, f"{prefix}{key}.")
        elif _WORD.fullmatch(str(key)) and 0 < len(items) <= 16 and all(_is_public(str(key), item) for item in items):
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def _is_public(key: str, value: Any) -> bool:
    if isinstance(value, str):
        is_name = hub_name(value) or (_WORD.fullmatch(value) and not Path(value).exists())
        return bool(is_name) and not _SECRET.search(key)
    return isinstance(value, bool | int | float)


def _metadata(facts: Facts) -> dict[str, Any]:
    base = facts.get("base_model")
    return {
        "library_name": facts.get("library"),
        "pipeline_tag": facts.get("pipeline"),
        "base_model": base,
        "base_model_relation": base and ("adapter" if facts.get("is_adapter") else "finetune"),
        "datasets": facts.get("data", {}).get("hub_datasets"),
        "tags": ["lightning_llm", *filter(None, [_task(facts).lower()])],
        "model-index": (results := list(_results(facts))) and [{"name": _title(facts), "results": results}],
    }


def _results(facts: Facts) -> Iterator[dict[str, Any]]:
    validation = {name[4:]: value for name, value in facts.get("metrics", {}).items() if name.startswith("val/")}
    sets = [("validation", validation), *((each["task"], each["metrics"]) for each in facts.get("scores", ()))]
    for name, metrics in (each for each in sets if each[1]):
        yield {
            "task": {"type": facts.get("pipeline") or "other"},
            "dataset": {"type": name, "name": name},
            "metrics": [{"type": metric, "value": value} for metric, value in metrics.items()],
        }


def _task(facts: Facts) -> str:
    return str(facts.get("module", "")).removesuffix("Module")


def _title(facts: Facts) -> str:
    base = str(facts.get("base_model") or "").rpartition("/")[2]
    return " ".join(filter(None, [base, _task(facts)])) or "Model"


def _sections(facts: Facts) -> Iterator[str]:
    yield f"# {_text(_title(facts))}"
    what = "A LoRA adapter" if facts.get("is_adapter") else "A model"
    start = f" from {_text(base)}" if (base := facts.get("base_model")) else ""
    if step := facts.get("step"):
        yield f"{what} that was trained{start} for {step:,} steps with {_text(facts['module'])} of lightning_llm."
    else:
        yield f"{what}{start}, exported with lightning_llm."
    if sources := (data := facts.get("data", {})).get("sources"):
        rows = [(name, f"{own['records']:,}", f"{own['tokens']:,}") for name, own in sources.items()]
        yield "## Data"
        yield "The counts are of one epoch." if data["whole_epoch"] else "The counts are of what the run had read."
        yield _table(("Source", "Records", data.get("unit", "tokens").capitalize()), rows)
    if metrics := facts.get("metrics"):
        yield from ("## Metrics", _table(("Metric", "Last value"), ((k, f"{v:.4g}") for k, v in metrics.items())))
    if scores := facts.get("scores"):
        found = [(each, name, value) for each in scores for name, value in each["metrics"].items()]
        yield "## Benchmarks"
        yield _table(
            ("Task", "Metric", "Score", "Settings"), [(e["task"], n, f"{v:.4g}", e["how"]) for e, n, v in found]
        )
    if settings := facts.get("settings"):
        yield from ("## Settings", _table(("Setting", "Value"), settings.items()))


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [headings, ["---"] * len(headings), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(value: object) -> str:
    """Markdown that shows a value as it is. Within a word or a number, some marks mean nothing."""
    text = " ".join(printable(str(value)).split())
    return text if re.fullmatch(r"-?[^\W_]+([_.,/ -][^\W_]+)*", text) else _MARKUP.sub(r"\\\g<0>", text)
