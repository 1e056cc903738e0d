"""The records that are too few for another step at a window's end, and join the next window."""

import base64
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lightning_llm.data.cache.prepared import PreparedShard, ShardBuilder, parse_table, serialise
from lightning_llm.data.encoding import Example
from lightning_llm.data.planning.plan import Plan
from lightning_llm.data.planning.window import Window
from lightning_llm.errors import UserError


@dataclass(frozen=True)
class Leftovers:
    """A copy of at most one step, in plain values. So neither the cache nor a resume needs the window before."""

    table: str
    names: list[str]
    done: float
    """The share of the epoch that is done without them."""
    folders: str
    """A digest of where the files lay, if the records name other files."""

    @classmethod
    def of(cls, window: Window, plan: Plan, done: float, folders: str) -> "Leftovers | None":
        """A piece of a document becomes a record of its own."""
        if len(plan.left_over) == 0:
            return None
        builder = ShardBuilder()
        names: dict[str, int] = {}
        for record, start, stop in (span for unit in plan.left_over.tolist() for span in plan.layout.spans(unit)):
            columns = {name: np.ascontiguousarray(each) for name, each in window.piece(record, start, stop).items()}
            targets = int(window.targets[record]) if stop - start == window.lengths[record] else stop - start - 1
            name, position = window.origin(record)
            builder.keep(Example(columns, stop - start, targets), names.setdefault(name, len(names)), position)
        return cls(base64.b64encode(b"".join(serialise(builder.table()))).decode(), list(names), done, folders)

    def shard(self) -> PreparedShard:
        if (table := parse_table(pa.py_buffer(base64.b64decode(self.table)))) is None:
            raise UserError("The records that this checkpoint holds are damaged. Resume from an earlier one.")
        # Anyone can write a checksum, and NumPy would follow an offset that points outside the buffer.
        table.validate(full=True)
        return PreparedShard(table, self.names)
