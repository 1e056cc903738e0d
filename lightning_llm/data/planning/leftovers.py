"""The records that are too few for another step at a window's end, and join the next window."""

import base64
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import pyarrow as pa

from lightning_llm.data.cache.prepared import JOINED, PreparedShard, ShardBuilder, parse_table, serialise
from lightning_llm.data.encoding import UNHASHED, Example
from lightning_llm.data.planning.plan import Plan
from lightning_llm.data.planning.window import Selection, Window
from lightning_llm.errors import UserError


@dataclass(frozen=True)
class Leftovers:
    """A copy of at most one step, in plain values. So neither the cache nor a resume needs the window before."""

    table: str
    names: list[str]
    sources: list[str]
    """That of each record."""
    done: float
    """The share of the epoch that is done without them."""
    folders: str
    """A digest of where the files lay, if the records name other files."""
    stretches: list[list[int]] = field(default_factory=list)
    """Where each record lies in the corpus."""
    rounds: list[int] = field(default_factory=list)
    """That of each record, if the window had several."""

    @classmethod
    def of(cls, window: Window, plan: Plan, done: float, folders: str) -> "Leftovers | None":
        """A piece of a document becomes a record of its own."""
        if len(plan.left_over) == 0:
            return None
        builder, sources = ShardBuilder(), []
        names: dict[str, int] = {}
        spans = [span for unit in plan.left_over.tolist() for span in plan.layout.spans(unit)]
        for record, start, stop in spans:
            piece = window.piece(record, start, stop).items()
            columns = {name: np.ascontiguousarray(values) for name, values in piece if name != UNHASHED}
            targets = int(window.targets[record]) if stop - start == window.lengths[record] else stop - start - 1
            first, *others = ((names.setdefault(name, len(names)), at) for name, at in window.origins(record))
            columns[JOINED] = np.array(others, np.int64).flatten()
            builder.keep(Example(columns, stop - start, targets), *first)
            sources.append(window.source(record))
        table = base64.b64encode(b"".join(serialise(builder.table()))).decode()
        records, starts, stops = np.array(spans).T
        rounds = [] if window.rounds is None else window.rounds[records].tolist()
        stretches = window.provenance.of_pieces(records, starts, stops).tolist()
        return cls(table, list(names), sources, done, folders, stretches, rounds)

    def selections(self) -> list[Selection]:
        shard, runs = self._shard(), groupby(range(len(self.sources)), self.sources.__getitem__)
        stands_for = np.array(self.stretches) if self.stretches else None
        return [Selection(shard, np.array(list(rows)), source=source, stands_for=stands_for) for source, rows in runs]

    def _shard(self) -> PreparedShard:
        if (table := parse_table(pa.py_buffer(base64.b64decode(self.table)))) is None:
            raise UserError("The records that this checkpoint holds are damaged. Resume from an earlier one.")
        # Anyone can write a checksum, and NumPy would follow an offset that points outside the buffer.
        table.validate(full=True)
        return PreparedShard(table, self.names)
