"""Which copy of each document a run keeps: the one in the shard that it met first."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_llm.data.cache.prepared import PreparedShard
from lightning_llm.data.cleaning.entries import NEAR, Branches, Content, Entry, branch_of, entries_in, reference
from lightning_llm.data.cleaning.index import PAIR, Index, Pairs, pairs_of
from lightning_llm.data.cleaning.minhash import Keys, Matcher, Matches, Signatures
from lightning_llm.data.dedup import Hashes
from lightning_llm.data.hashing import Ints, scramble

_LOWER_HALF = reference(1) - 1


class Visit(NamedTuple):
    """A shard as the ledger sees it: its identity, a digest of its examples, and their hashes."""

    shard: int
    digest: str
    hashes: Hashes
    prepared: PreparedShard | None = None
    """For near deduplication, which needs its signatures and places."""
    parents: Sequence[int] = ()
    """The shards that it was a part of, before the mix changed."""


class Partner(NamedTuple):
    """The document that another one is a near copy of. A held-out one has no `shard`."""

    place: str
    similarity: float
    shard: int | None
    row: int


class ShardChanged(Exception):
    """The ledger holds other content for the shard whose identity this carries."""


class LedgerIncomplete(Exception):
    """Entries that a cursor counts on are not in the folder."""


class Ledger:
    """Each shard adds one entry. Every rank meets the shards in one order, so all write the same files, and a cursor
    needs only their `count`. Later epochs add nothing. Without a `folder` the ledger begins empty.

    With a `matcher`, a document that is like an earlier one is a near copy, also if that one is a near copy itself.
    """

    def __init__(
        self, folder: Path | None, count: int, matcher: Matcher | None = None, branches: Branches = ()
    ) -> None:
        self.count = self._indexed = count
        self._folder, self._matcher, self._branches = folder, matcher, branches
        self._unsaved: dict[int, Content] = {}
        self._by_ordinal = {entry.ordinal: entry for entry in (entries_in(folder, branches) if folder else ())}
        self._by_shard = {entry.shard: entry for entry in self._by_ordinal.values()}
        if sum(ordinal < count for ordinal in self._by_ordinal) < count:
            raise LedgerIncomplete

    def keep(self, visits: Sequence[Visit]) -> list[Ints]:
        """The rows of each of these distinct shards that are no exact copies, in file order."""
        for visit in visits:
            if visit.shard in self._by_shard and self._by_shard[visit.shard].digest != visit.digest:
                raise ShardChanged(visit.shard)
        new = [visit for visit in visits if (entry := self._entry_of(visit)) is None or entry.ordinal >= self.count]
        decided = {} if all(map(self._entry_of, new)) else self._decide(new)
        self.count += len(new)
        return [decided[visit.shard] if visit.shard in decided else self._recall(visit) for visit in visits]

    def near_copies(self, visit: Visit, rows: Ints, most: int) -> tuple[Ints, list[Partner]]:
        """Those among rows that `keep` gave, and the partners of the first `most`."""
        if self._matcher is None or (entry := self._entry_of(visit)) is None:
            return rows[:0], []
        hashes, near, _ = self._read(entry.ordinal)
        found = hashes.find(visit.hashes[rows])
        is_copy, partners = near["partner"][found] >= 0, []
        for record in near[found[is_copy][:most]]:
            ordinal, index = divmod(int(record["partner"]), reference(1))
            other, shard = self._read(ordinal), self._by_ordinal[ordinal].shard
            partners.append(
                Partner(other.place(index), float(record["similarity"]), shard, int(other.near["row"][index]))
            )
        return rows[is_copy], partners

    def save(self, folder: Path) -> None:
        for ordinal, content in self._unsaved.items():
            if self._folder or not (folder / self._by_ordinal[ordinal].name).exists():
                self._by_ordinal[ordinal].write(folder, content)

    def _entry_of(self, visit: Visit) -> Entry | None:
        return next((self._by_shard[each] for each in (visit.shard, *visit.parents) if each in self._by_shard), None)

    def _decide(self, new: Sequence[Visit]) -> dict[int, Ints]:
        hashes = Hashes.join(visit.hashes for visit in new)
        first = hashes.first_copies()
        kept = first[self._are_unseen(hashes[first])]
        edges = np.cumsum([0, *(len(visit.hashes) for visit in new)])
        owners = edges.searchsorted(kept, side="right") - 1
        by_visit = np.split(kept[np.argsort(owners, kind="stable")], np.bincount(owners, minlength=len(new)).cumsum())
        rows = [own - start for own, start in zip(by_visit[:-1], edges[:-1], strict=True)]
        contents = [Content(visit.hashes[own]) for visit, own in zip(new, rows, strict=True)]
        if self._matcher is not None:
            contents = self._with_near(self._matcher, new, rows)
        for ordinal, (visit, content) in enumerate(zip(new, contents, strict=True), self.count):
            sizes = len(content.hashes), content.near.nbytes + len(content.names)
            entry = Entry(ordinal, visit.shard, visit.digest, *sizes, branch_of(ordinal, self._branches))
            self._by_ordinal[ordinal] = self._by_shard[visit.shard] = entry
            self._unsaved[ordinal] = content
        return {visit.shard: np.sort(own) for visit, own in zip(new, rows, strict=True)}

    def _are_unseen(self, distinct: Hashes) -> np.ndarray:
        unseen = np.ones(len(distinct) + 1, dtype=bool)  # The spare last place takes the -1 of what is not found.
        for ordinal in range(self._indexed, self.count):
            unseen[distinct.find(self._read(ordinal).hashes)] = False
        if self._folder and self._indexed:
            order = np.argsort(keys := _keys_of(distinct))
            with Index(self._folder, "exact", self._indexed, self._branches, self._exact_pairs) as index:
                found = index.find(keys[order])
            unseen[order[(found >= 0) & (found & _LOWER_HALF == distinct.low[order])]] = False
        return unseen[:-1]

    def _with_near(self, matcher: Matcher, new: Sequence[Visit], rows: Sequence[Ints]) -> list[Content]:
        """The entries of these rows, which are in the order of their hashes. They are matched in file order."""
        recent = [self._read(ordinal).near for ordinal in range(self._indexed, self.count)]
        own = [_described(visit, each) for visit, each in zip(new, rows, strict=True)]
        orders = [np.argsort(near["row"]) for near in (*recent, *own)]
        in_order = [near["signature"][order] for near, order in zip((*recent, *own), orders, strict=True)]
        references = np.concatenate([reference(ordinal) + order for ordinal, order in enumerate(orders, self._indexed)])
        partner, similarity = matcher.among(signatures := np.concatenate(in_order))
        start = sum(map(len, recent))
        matches = Matches(np.where(partner < 0, -1, references[partner])[start:], similarity[start:])
        self._match_indexed(matcher, signatures[start:], matches)
        contents, edges = [], pairwise(np.cumsum([0, *map(len, own)]))
        for visit, near, order, (a, b) in zip(new, own, orders[len(recent) :], edges, strict=True):
            near["partner"][order], near["similarity"][order] = matches.partner[a:b], matches.similarity[a:b]
            assert visit.prepared is not None
            contents.append(Content.with_near(visit.hashes[near["row"].astype(np.int64)], near, visit.prepared.names))
        return contents

    def _match_indexed(self, matcher: Matcher, signatures: Signatures, matches: Matches) -> None:
        """Add the matches with earlier windows. Each of their entries that has a candidate is read once."""
        if not (self._folder and self._indexed):
            return
        found = []
        with Index(self._folder, "near", self._indexed, self._branches, self._near_pairs) as index:
            for rows, keys in matcher.keys(signatures):
                values = index.find(keys)
                found.append(np.stack([values, rows])[:, values >= 0])
        values, rows = np.concatenate(found, axis=1)
        order = np.argsort(values, kind="stable")
        ordinals, starts = np.unique(values[order] >> 32, return_index=True)
        for ordinal, part in zip(ordinals.tolist(), np.split(order, starts)[1:], strict=True):
            theirs = self._read(ordinal).near["signature"]
            matcher.confirm(matches, signatures, rows[part], theirs, values[part] & _LOWER_HALF, reference(ordinal))

    def _exact_pairs(self, ordinal: int) -> Pairs:
        hashes = self._read(ordinal).hashes
        return pairs_of(_keys_of(hashes), reference(ordinal) + hashes.low.astype(np.int64))

    def _near_pairs(self, ordinal: int) -> Pairs:
        assert self._matcher is not None
        bands = self._matcher.keys(self._read(ordinal).near["signature"])
        return np.concatenate([pairs_of(keys, reference(ordinal) + rows) for rows, keys in bands], dtype=PAIR)

    def _recall(self, visit: Visit) -> Ints:
        entry, first = self._entry_of(visit), visit.hashes.first_copies()
        assert entry is not None
        return np.sort(first[self._read(entry.ordinal).hashes.find(visit.hashes[first]) >= 0])

    def _read(self, ordinal: int) -> Content:
        if ordinal in self._unsaved or self._folder is None:
            return self._unsaved[ordinal]
        return self._by_ordinal[ordinal].read(self._folder)


def _keys_of(hashes: Hashes) -> Keys:
    """With the low part, which the index keeps as a value, a key tells the whole hash."""
    return hashes.high ^ scramble(hashes.low.astype(np.uint64), 0)


def _described(visit: Visit, rows: Ints) -> np.ndarray:
    assert visit.prepared is not None
    near, (files, positions) = np.zeros(len(rows), NEAR), visit.prepared.places()
    near["signature"], near["row"] = visit.prepared.signatures[rows], rows
    near["file"], near["position"] = files[rows], positions[rows]
    return near
