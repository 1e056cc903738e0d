"""Choosing validation records out of the training data, and keeping every copy of them out of training."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import orjson

from lightning_llm.data.cache.prepared import PreparedShard, ShardBuilder, read_table, write_table
from lightning_llm.data.cleaning.ledger import Partner
from lightning_llm.data.cleaning.minhash import Matcher
from lightning_llm.data.dedup import Hashes
from lightning_llm.data.encoding import Example
from lightning_llm.data.formats import place
from lightning_llm.data.hashing import Ints
from lightning_llm.errors import UserError

Pool = Sequence[tuple[str, PreparedShard]]
"""Shards with the labels of their sources. Their rows are numbered as one list."""
Draw = Callable[[Hashes, Ints], Ints]
"""Puts rows in the order in which they are held out."""

# The most tokens of a document that is held out whole. A longer one would make every validation slow.
_LONGEST_WHOLE_DOCUMENT = 1_000_000


class HeldOut:
    """A copy of the chosen records, by source, so that validation needs none of the shards that they came from.

    The rows in `divided` are only the start of a document, whose rest trains.
    """

    def __init__(self, shard: PreparedShard, counts: Mapping[str, int], divided: Sequence[int]) -> None:
        self.shard = shard
        edges = np.cumsum([0, *counts.values()])
        self.rows = {label: np.arange(edges[i], edges[i + 1]) for i, label in enumerate(counts)}
        self._divided = list(divided)
        self._by_hash = shard.hashes.first_copies()

    def without(self, shard: PreparedShard, rows: Ints) -> tuple[Ints, Ints]:
        """The `rows` that still train, and for each how many of its first tokens are held out and must be skipped."""
        found = self.shard.hashes[self._by_hash].find(shard.hashes[rows])
        own = self._by_hash[found]
        stays = (found < 0) | np.isin(own, self._divided)
        return rows[stays], np.where(found < 0, 0, np.minimum(self.shard.lengths[own], shard.lengths[rows]))[stays]

    def near_copies(self, matcher: Matcher, shard: PreparedShard, rows: Ints, most: int) -> tuple[Ints, list[Partner]]:
        """Those among `rows`, and the partners of the first `most`."""
        own, similarity = matcher.between(shard.signatures[rows], self.shard.signatures)
        first = zip(own[own >= 0][:most].tolist(), similarity[own >= 0][:most].tolist(), strict=True)
        return rows[own >= 0], [Partner(place(*self.shard.origin(row)), alike, None, row) for row, alike in first]

    def save(self, path: Path, encoder_key: str) -> None:
        counts = {label: len(rows) for label, rows in self.rows.items()}
        about = {"names": self.shard.names, "counts": counts, "divided": self._divided, "encoder": encoder_key}
        write_table(path, self.shard.table.replace_schema_metadata({"held_out": orjson.dumps(about)}))

    @classmethod
    def load(cls, path: Path, encoder_key: str | None) -> "HeldOut | None":
        """Nothing if they were encoded in another way than that of the key. Choosing again finds the same records."""
        if (table := read_table(path)) is None:
            return None
        about = orjson.loads(table.schema.metadata[b"held_out"])
        if encoder_key not in (None, about.get("encoder", encoder_key)):
            return None
        return cls(PreparedShard(table, about["names"]), about["counts"], about.get("divided", []))

    @classmethod
    def choose(
        cls,
        windows: Iterable[Pool],
        count: int,
        draw: Draw,
        room: int | None,
        early: Sequence[PreparedShard],
        matcher: Matcher | None,
    ) -> "HeldOut":
        """`count` distinct records that are not in the `early` shards, from as few of the first windows as it takes.

        Where records are documents that are joined into chunks of `room` tokens, it is those of `count` chunks.
        """
        pool: list[tuple[str, PreparedShard]] = []
        trained = Hashes.join(shard.hashes for shard in early)
        trained, available = trained[trained.first_copies()], 0
        for window in windows:
            pool += window
            hashes = Hashes.join(shard.hashes for _, shard in pool)
            distinct = hashes.first_copies()
            if matcher is not None:
                signatures = np.concatenate([shard.signatures for shard in (*early, *(each for _, each in pool))])
                distinct = distinct[matcher.among(signatures).partner[len(signatures) - len(hashes) :][distinct] < 0]
            drawn = draw(hashes, distinct[trained.find(hashes[distinct]) < 0])
            lengths = np.concatenate([shard.lengths for _, shard in pool])
            if room is None:
                if (available := len(drawn)) > count:
                    return cls._copy(pool, {record: lengths[record] for record in drawn[:count].tolist()})
                continue
            labels = list(dict.fromkeys(label for label, _ in pool))
            owners = np.repeat([labels.index(label) for label, _ in pool], [len(shard) for _, shard in pool])
            sources = [drawn[owners[drawn] == number] for number in range(len(labels))]
            tokens = [int(lengths[documents].sum()) for documents in sources]
            available = sum(-(-each // room) for each in tokens)
            if sum(shares := _shares(tokens, count, room)) == count:
                taken = (_documents(*each, lengths, room) for each in zip(sources, shares, strict=True))
                return cls._copy(pool, {record: length for part in taken for record, length in part.items()})
        advice = " A plain text file is one record, unless its source sets sample_by to paragraph or line."
        reason = " after its first window" if len(trained) else ", so none would be left"
        raise UserError(
            f"val_size is {count:,}, but train has only {available:,} distinct records{reason}. "
            f"Lower val_size.{advice if room is None else ''}"
        )

    @classmethod
    def _copy(cls, pool: Pool, lengths: Mapping[int, int]) -> "HeldOut":
        """Copy records out of the pool. `lengths` gives each chosen record, and how many of its tokens to take."""
        starts, chosen = np.cumsum([0, *(len(shard) for _, shard in pool)]), sorted(lengths)
        by_label: dict[str, list[tuple[PreparedShard, int, int]]] = {}
        for record, owner in zip(chosen, np.searchsorted(starts, chosen, side="right") - 1, strict=True):
            label, shard = pool[owner]
            by_label.setdefault(label, []).append((shard, int(record - starts[owner]), lengths[record]))
        builder, divided = ShardBuilder(), []
        names: dict[str, int] = {}
        for number, (shard, row, length) in enumerate(record for records in by_label.values() for record in records):
            (name, position), columns = shard.origin(row), shard.columns(row)
            if length < shard.lengths[row]:
                columns = {key: values if key == "identity" else values[:length] for key, values in columns.items()}
                divided.append(number)
            file, known = names.setdefault(name, len(names)), shard.hashes[np.array([row])]
            builder.keep(Example(columns, length, shard.targets[row]), file, position, known)
            if len(shard.signatures):
                builder.sign(shard.signatures[row])
        counts = {label: len(records) for label, records in by_label.items()}
        return cls(PreparedShard(builder.table(), list(names)), counts, divided)


def _shares(tokens: Sequence[int], count: int, room: int) -> list[int]:
    """Each source's part of `count` chunks, by its size. No source gives its last, so the sum may fall short."""
    bids = [
        (size / (2 * chunk + 1), source)
        for source, size in enumerate(tokens)
        for chunk in range(min(count, (size - 1) // room))
    ]
    winners = [source for _, source in sorted(bids, reverse=True)[:count]]
    return [winners.count(source) for source in range(len(tokens))]


def _documents(drawn: Ints, chunks: int, lengths: Ints, room: int) -> dict[int, int]:
    """The first of one source's documents that reach into the last chunk, with the tokens to take of each.

    A document that is too large a part of the source comes only if the others do not suffice, and gives its start.
    """
    if chunks == 0:
        return {}
    longest = max(chunks * room, min(int(lengths[drawn].sum()) // 10, _LONGEST_WHOLE_DOCUMENT))
    order = drawn[np.argsort(lengths[drawn] > longest, kind="stable")]
    chosen = order[: np.searchsorted(np.cumsum(lengths[order]), (chunks - 1) * room, side="right") + 1]
    taken = lengths[chosen]
    if taken[-1] > longest or len(chosen) == len(order):
        taken[-1] = chunks * room - taken[:-1].sum()
    return dict(zip(chosen.tolist(), taken.tolist(), strict=True))
