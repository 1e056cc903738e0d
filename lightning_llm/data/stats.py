"""The count of what was read, kept and left out."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_llm.console import say
from lightning_llm.errors import UserError

EXAMPLES_OF_A_REASON = 10


@dataclass(frozen=True)
class DataStats:
    """Counts of one source, or of several added up. Every record read is either kept or dropped."""

    records_kept: int = 0
    tokens: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    malformed: dict[str, int] = field(default_factory=dict)
    """The part of `dropped` that counts against `max_bad_fraction`."""
    changed: dict[str, int] = field(default_factory=dict)
    """Records that were not dropped but altered, by what was done to them."""
    examples: dict[str, list[str]] = field(default_factory=dict)
    """The first few places of each reason."""
    repeated_records: int = 0
    repeated_tokens: int = 0
    """With `repeated_records`, what a weight or a quota made a source give on top of its first pass."""
    records_before_joining: int = 0
    """How many records the files held, if they are joined and cut into chunks. The other counts are then of chunks."""
    missed: dict[str, int] = field(default_factory=dict)
    """What the dropped records would have added to a metric, such as their words."""

    @property
    def records_read(self) -> int:
        return self.records_kept + sum(self.dropped.values())

    def __add__(self, other: "DataStats") -> "DataStats":
        return DataStats(**{name: _added(own, getattr(other, name)) for name, own in vars(self).items()})

    def as_report(self) -> dict[str, Any]:
        report = {"records_read": self.records_read, **asdict(self)}
        del report["missed"]
        return {name: value for name, value in report.items() if value or name != "records_before_joining"}

    def require_few_malformed(self, max_bad_fraction: float) -> None:
        count, records = sum(self.malformed.values()), self.records_before_joining or self.records_read
        if count > max_bad_fraction * records:
            commonest = max(self.malformed, key=self.malformed.__getitem__)
            raise UserError(
                f"{self.examples[commonest][0].rstrip('.')}. {count:,} of {records:,} records are malformed, "
                f"more than max_bad_fraction ({max_bad_fraction:g}) allows. Mend them, or raise it to skip them."
            )


def _added(first: Any, second: Any) -> Any:
    """The sum of two counts, of two lists of examples, or of two mappings of either."""
    if isinstance(first, dict):
        merged = first | second | {key: _added(first[key], second[key]) for key in first.keys() & second.keys()}
        return {key: value for key, value in merged.items() if value}
    return (first + second)[:EXAMPLES_OF_A_REASON] if isinstance(first, list) else first + second


def describe(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())


def announce(split: str, stats: DataStats, unit: str, announced: DataStats | None = None) -> DataStats:
    """Say what the data holds: at first, and again whenever more of it turns out to be malformed."""
    if announced is None or announced.malformed != stats.malformed:
        drops = f"; left out: {describe(stats.dropped)}" if stats.dropped else ""
        changes = f"; changed: {describe(stats.changed)}" if stats.changed else ""
        say(f"{split}: {stats.records_kept:,} records of {stats.tokens:,} {unit}{drops}{changes}.")
        for reason in (reason for reason in stats.dropped if reason in stats.examples):
            say(f"  The first: {stats.examples[reason][0]}")
    return stats


StatsBySource = Mapping[str, DataStats]
"""Counts by the label of their source."""


def add_up(by_source: StatsBySource, more: Iterable[tuple[str, DataStats]]) -> dict[str, DataStats]:
    result = dict(by_source)
    for label, stats in more:
        result[label] = result.get(label, DataStats()) + stats
    return result


def total(by_source: StatsBySource) -> DataStats:
    return sum(by_source.values(), DataStats())


def as_report(by_source: StatsBySource) -> dict[str, Any]:
    """The counts, with each source's `share` of the trained tokens and the mean `passes` over a kept record."""
    whole = total(by_source)
    sources = {
        label: stats.as_report()
        | {
            "share": (stats.tokens + stats.repeated_tokens) / max(whole.tokens + whole.repeated_tokens, 1),
            "passes": (stats.records_kept + stats.repeated_records) / max(stats.records_kept, 1),
        }
        for label, stats in by_source.items()
    }
    return whole.as_report() | {"sources": sources}
