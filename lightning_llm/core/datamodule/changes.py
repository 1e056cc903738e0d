"""The changes of a run's mix: what a checkpoint holds of them, and how an earlier stage finds its files again."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning_llm.core.datamodule.order import Order
from lightning_llm.core.datamodule.splits import BENCHMARKS
from lightning_llm.data.atomic import PARTIAL, atomic
from lightning_llm.data.planning.stages import Stage, packed, unpacked
from lightning_llm.data.sources.files import DataFile, LocalFile
from lightning_llm.data.sources.listing import Listed, Pins, join_single_files
from lightning_llm.data.sources.source import MemoryPath, Source, identity_of, is_remote, transform_of
from lightning_llm.data.weights import in_tokens
from lightning_llm.errors import UserError
from lightning_llm.runtime.checkpoint_state import require_same_settings

_MIX = "train", "weight", "quota"
DERIVED_STATE = shutil.ignore_patterns("*.run", "*.lock", f"*{PARTIAL}")
"""What a copy of a run's `data_state` does without."""


@dataclass(frozen=True)
class StoredStage:
    """A stage, with all that it takes to list and order its files once the config no longer names them."""

    stage: Stage
    order_version: int
    sources: Sequence[Mapping[str, Any]]
    pins: Pins = field(default_factory=dict)
    """Of a stage that has ended. Those of the last are the checkpoint's own."""

    @classmethod
    def of(cls, stage: Stage, order: Order, listing: Sequence[Listed]) -> "StoredStage":
        """A transform is noted by its key, since a checkpoint must not name code to run."""
        stored = (entry.source for entry in listing if not isinstance(entry.source.path, MemoryPath))
        sources = [vars(source) | {"path": str(source), "transform": transform_of(source)} for source in stored]
        return cls(stage, order.version, sources)

    @classmethod
    def from_text(cls, text: str) -> "StoredStage":
        plain = unpacked(text)
        return cls(Stage.from_plain(plain["stage"]), plain["order_version"], plain["sources"], plain["pins"])

    @cached_property
    def text(self) -> str:
        rest = {name: getattr(self, name) for name in ("order_version", "sources", "pins")}
        return packed({"stage": self.stage.to_plain(), **rest})

    def listing(self, present: Sequence[Listed], list_again: Callable[[Source, Pins], Listed]) -> list[Listed]:
        """Its files are looked for among the `present` ones, and where they were. One that is gone fails when read."""
        transforms = {transform_of(entry.source): entry.source.transform for entry in present} | {None: None}
        found, earlier = self._found_in(present), []
        for options in self.sources if self.stage.in_use - found.keys() else ():
            source = Source(**{name: value for name, value in options.items() if name != "transform"})
            if options["transform"] in transforms and (not is_remote(source) or identity_of(source) in self.pins):
                with suppress(UserError):
                    entry = list_again(source, self.pins)
                    earlier.append(entry._replace(source=replace(source, transform=transforms[options["transform"]])))
        found, listing = self._found_in(earlier) | found, []
        for label, name, weight, quota, numbers in self.stage.members:
            source = next((found[number][0] for number in numbers if number in found), Source(label))
            files = [found[number][1] if number in found else self._gone(number) for number in numbers]
            listing.append(Listed(replace(source, name=name, weight=weight, quota=quota), label, files))
        return listing

    def _found_in(self, listing: Sequence[Listed]) -> dict[int, tuple[Source, DataFile]]:
        joined = join_single_files(listing)
        return {n: (joined[e].source, joined[e].files[p]) for (e, p), n in self.stage.matches(joined).items()}

    def _gone(self, number: int) -> LocalFile:
        _, name, _, size = self.stage.files[number]
        return LocalFile(name, size, name, 0, 0, name)


def has_other_mix(state: Mapping[str, Any], now: Mapping[str, Any], is_allowed: bool) -> bool:
    """Whether the settings have another mix than the checkpoint's. Refuses any other change, and one not allowed."""
    saved = {BENCHMARKS: None} | state["settings"]
    is_changed, advice = any(saved.get(name, now[name]) != now[name] for name in _MIX), ""
    if is_changed and not state.get("mix"):
        advice = " To change the mix, first resume with the old one until this version has saved a checkpoint."
    elif is_changed and not is_allowed:
        advice = " If the new mix is meant, set data.allow_mix_change to true."
    fixed = {name: value for name, value in now.items() if advice or name not in _MIX}
    require_same_settings(saved, fixed, ("train", "tokenizer", BENCHMARKS), advice)
    return is_changed


def with_schedule(entry: Listed, max_tokens: int | None, is_train: bool) -> Listed:
    """The places of a weight's schedule become tokens. An evaluation reads each source once, whatever its weight."""
    if not isinstance(entry.source.weight, list | tuple):
        return entry
    weight = in_tokens(entry.source.weight, max_tokens, entry.source) if is_train else 1
    return entry._replace(source=replace(entry.source, weight=weight))


def describe_change(before: Stage, after: Stage) -> str:
    files = {"added": after.in_use - before.in_use, "removed": before.in_use - after.in_use}
    parts = [f"{len(numbers):,} file(s) {verb}" for verb, numbers in files.items() if numbers]
    for member in after.members:
        kind, value = ("weight", member.weight) if member.quota is None else ("quota", member.quota)
        parts += [f"{member.label} has the {kind} {value}"] * (value is not None)
    return f"The mix changes after step {after.step:,}: {'; '.join(parts) or 'each record comes once an epoch'}."


def bring_state(folder: Path, checkpoint: Path) -> None:
    """A run that begins from the checkpoint of another gets a copy of what that one remembers of its data."""
    if not folder.exists() and (theirs := checkpoint.parent.parent / folder.parent.name / folder.name).is_dir():
        with atomic(folder) as partial:
            shutil.copytree(theirs, partial, ignore=DERIVED_STATE)
