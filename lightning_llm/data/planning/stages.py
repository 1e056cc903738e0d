"""The stages of a run: from its start, and from each step at which it was resumed with another mix.

A stage keeps the shards of the one before as they were cut, since the ledger and the backlog know them so. New files
get shards of their own. A removed file stays on record, and goes on where it stood if it comes back.
"""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lightning_llm.data.hashing import digest
from lightning_llm.data.planning.backlog import Backlog
from lightning_llm.data.planning.shards import Listing, Shard
from lightning_llm.data.sources.files import DataFile, extent_of, name_in_run
from lightning_llm.data.sources.source import Source, is_mixed, reading_of
from lightning_llm.errors import UserError


class KnownFile(NamedTuple):
    label: str
    name: str
    content: str
    """A digest of its name without its folder, its size, and how it is read."""
    size: int

    @classmethod
    def of(cls, source: Source, label: str, file: DataFile) -> "KnownFile":
        content = digest(name_in_run(file), extent_of(file), reading_of(source))[:16]
        return cls(label, file.name, content, extent_of(file))


class Cut(NamedTuple):
    """A shard, whose identity is its place among the cuts. One that has been divided has no files."""

    files: Sequence[int]
    part: int
    parts: int
    parents: Sequence[int] = ()


class Member(NamedTuple):
    """A source of the mix, with the numbers of its files."""

    label: str
    name: str | None
    weight: Any
    quota: int | None
    files: Sequence[int]


@dataclass(frozen=True)
class Stage:
    step: int
    """The optimiser steps that came before it."""
    step_in_epoch: int
    files: Sequence[KnownFile]
    cuts: Sequence[Cut]
    members: Sequence[Member]
    backlog: Backlog | None
    """What it began with, unless it began the run."""
    branch: str = ""
    """A name for all that decides which shards it meets."""

    @classmethod
    def first(cls, listing: Listing, shards: Sequence[Shard]) -> "Stage":
        files: list[KnownFile] = []
        numbers = _numbered(listing, {}, files)
        return cls(0, 0, files, _cuts_of(shards, range(len(files))), _members(listing, numbers), None)

    def changed(
        self, listing: Listing, backlog: Backlog, cut: Callable[[Listing], list[Shard]], step: int, step_in_epoch: int
    ) -> "Stage":
        """The stage that follows with the files of `listing`. `cut` makes shards of those that are new."""
        files, known = list(self.files), len(self.files)
        numbers = _numbered(listing, self.matches(listing), files)
        cuts, backlog = _divided(self.cuts, self._with_removed(backlog), numbers)
        added = [
            (source, label, [file for file, number in zip(own, own_numbers, strict=True) if number >= known])
            for (source, label, own), own_numbers in zip(listing, numbers, strict=True)
        ]
        new = _cuts_of(cut(added), range(known, len(files)))
        backlog = replace(backlog, waiting=backlog.waiting.union(range(len(cuts), len(cuts) + len(new))))
        members = _members(listing, numbers)
        mix = [(member.weight, member.quota, member.files) for member in members]
        branch = digest(self.branch, step, repr(mix), [file.content for file in files])[:12]
        stage = Stage(step, step_in_epoch, files, cuts + new, members, backlog, branch)
        if backlog.pending(stage.shards(listing)) or any(is_mixed(source) for source, _, _ in listing):
            return stage
        # Only what has been used up is left, so the next epoch begins.
        backlog = replace(backlog, epoch=backlog.epoch + 1, window=0, done=0.0, rests={}, records={})
        return replace(stage, step_in_epoch=0, backlog=replace(backlog, waiting=frozenset(range(len(stage.cuts)))))

    def seen_as(self, listing: Listing) -> "Stage":
        """With the names that its files have now. `listing` must be of the same files in the same order."""
        numbers, files = [member.files for member in self.members], list(self.files)
        places = {(entry, place): n for entry, own in enumerate(numbers) for place, n in enumerate(own)}
        return replace(self, members=_members(listing, _numbered(listing, places, files)), files=files)

    def matches(self, listing: Listing) -> dict[tuple[int, int], int]:
        """The numbers of the files that the stage knows, by their entry and their place in it.

        A file may have moved, or have gone to a source of another name, but not both.
        """
        wanted = {
            (e, p): KnownFile.of(s, label, f) for e, (s, label, own) in enumerate(listing) for p, f in enumerate(own)
        }
        found: dict[tuple[int, int], int] = {}
        for fields in (("label", "name"), ("name",), ("label",)):
            free, taken = defaultdict(list), set(found.values())
            for number in sorted(set(range(len(self.files))) - taken, reverse=True):
                free[_key(self.files[number], fields)].append(number)
            for place, file in wanted.items():
                if place not in found and (numbers := free[_key(file, fields)]):
                    found[place] = numbers.pop()
        return found

    def shards(self, listing: Listing) -> list[Shard]:
        """`listing` is the stage's own."""
        shards: list[Shard] = []
        by_first_file = defaultdict(list)
        for identity, cut in enumerate(self.cuts):
            by_first_file[cut.files[0] if cut.files else None].append((identity, cut))
        for (source, label, own), member in zip(listing, self.members, strict=True):
            files = dict(zip(member.files, own, strict=True))
            for cuts in filter(None, map(by_first_file.get, member.files)):
                bundle = tuple(files[number] for number in cuts[0][1].files)
                for identity, cut in cuts:
                    shards.append(
                        Shard(len(shards), source, label, bundle, cut.part, cut.parts, (identity, *cut.parents))
                    )
        return shards

    @cached_property
    def in_use(self) -> set[int]:
        return {number for member in self.members for number in member.files}

    def to_plain(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("step", "step_in_epoch", "files", "cuts", "members", "branch")}
        return plain | {"backlog": self.backlog and self.backlog.to_plain()}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Stage":
        files, cuts = [KnownFile(*each) for each in plain["files"]], [Cut(*each) for each in plain["cuts"]]
        members = [Member(*each) for each in plain["members"]]
        backlog = plain["backlog"] and Backlog.from_plain(plain["backlog"])
        return cls(plain["step"], plain["step_in_epoch"], files, cuts, members, backlog, plain["branch"])

    def _with_removed(self, backlog: Backlog) -> Backlog:
        """A checkpoint's backlog tells only of the shards in use. The others stand where a change left them."""
        removed = {i for i, cut in enumerate(self.cuts) if cut.files and cut.files[0] not in self.in_use}
        if self.backlog is None or self.backlog.epoch != backlog.epoch:
            return replace(backlog, waiting=backlog.waiting | removed)
        rests = {identity: rest for identity, rest in self.backlog.rests.items() if identity in removed}
        waiting = backlog.waiting | (self.backlog.waiting & removed)
        return replace(backlog, waiting=waiting, rests={**backlog.rests, **rests})


def packed(plain: Any) -> str:
    """Plain values and arrays as short text, of which a checkpoint's reader makes quick work."""
    text = json.dumps(plain, default=np.ndarray.tolist, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def unpacked(text: str) -> Any:
    try:
        return json.loads(zlib.decompress(base64.b64decode(text)))
    except (ValueError, zlib.error) as error:
        raise UserError("This checkpoint's record of its mix is damaged. Resume from an earlier one.") from error


def _key(file: KnownFile, fields: Iterable[str]) -> tuple[str, ...]:
    return file.content, *(getattr(file, name) for name in fields)


def _numbered(listing: Listing, known: Mapping[tuple[int, int], int], files: list[KnownFile]) -> list[list[int]]:
    """The numbers of each entry's files. `files` gets the present names of those that are `known`, and the others."""
    numbers: list[list[int]] = [[] for _ in listing]
    for entry, (source, label, own) in enumerate(listing):
        for place, file in enumerate(own):
            numbers[entry].append(number := known.get((entry, place), len(files)))
            files[number : number + 1] = [KnownFile.of(source, label, file)]
    return numbers


def _members(listing: Listing, numbers: Sequence[Sequence[int]]) -> list[Member]:
    return [Member(label, s.name, s.weight, s.quota, own) for (s, label, _), own in zip(listing, numbers, strict=True)]


def _cuts_of(shards: Sequence[Shard], numbers: Iterable[int]) -> list[Cut]:
    """`numbers` are those of the shards' files, in turn."""
    cuts: list[Cut] = []
    numbers = iter(numbers)
    for shard in shards:
        cuts.append(
            Cut(cuts[-1].files if shard.index else [next(numbers) for _ in shard.files], shard.index, shard.count)
        )
    return cuts


def _divided(cuts: Sequence[Cut], backlog: Backlog, numbers: Sequence[Sequence[int]]) -> tuple[list[Cut], Backlog]:
    """A shard of several files is divided if some are gone, or if they now belong to different sources."""
    entry_of = {number: entry for entry, own in enumerate(numbers) for number in own}
    result, waiting, rests = list(cuts), set(backlog.waiting), dict(backlog.rests)
    for identity, cut in enumerate(cuts):
        groups = defaultdict(list)
        for place, number in enumerate(cut.files):
            groups[entry_of.get(number)].append(place)
        if len(groups) > 1:
            result[identity], rest = cut._replace(files=[]), rests.pop(identity, None)
            for places in groups.values():
                if rest is not None:
                    rests[len(result)] = rest.of_files(places, backlog.room)
                elif identity in waiting:
                    waiting.add(len(result))
                result.append(Cut([cut.files[place] for place in places], 0, 1, [identity, *cut.parents]))
    return result, replace(backlog, waiting=frozenset(waiting), rests=rests)
