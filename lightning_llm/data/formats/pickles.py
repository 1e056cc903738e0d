"""Pickles of plain values. No name in one is ever looked up, so none can run code."""

import io
import itertools
import pickle
import pickletools
import re
import warnings
from array import array
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from lightning_llm.data.formats.flat_ids import BLOCK, Block, documents
from lightning_llm.data.formats.json_files import LONE_SURROGATE, has_lone_surrogate
from lightning_llm.data.formats.lines import is_utf8
from lightning_llm.data.formats.records import Record, Shards
from lightning_llm.data.formats.stored import StoredFile
from lightning_llm.errors import UserError

# BININT2, BININT1, BININT, and LONG1 of up to eight bytes.
_INT = rb"(?:M..|K.|J....|\x8a(?:%b))" % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(9))
_FRAME = rb"(?:\x95.{8})"
_INTS = re.compile(_INT + b"++", re.DOTALL)
# PROTO, EMPTY_LIST, and its entry in the memo, before a first item that is an int.
_FLAT_START = re.compile(rb"\x80[\x02-\x05]%b?\](?:q.|\x94)?(?=\(?%b)" % (_FRAME, _INT), re.DOTALL)
# Between the ints of a flat list come only MARK, APPEND, APPENDS and FRAME.
_FLAT_STEP = re.compile(rb"(%b{1,1000}+)|[(ae]|%b" % (_INT, _FRAME), re.DOTALL)
_LONGEST_INT = 10
_LONGEST_STEP = 1000 * _LONGEST_INT

# Tuples are left out: as a key, a nest of them takes for ever to hash or overflows the C stack.
_PLAIN_OPCODE = re.compile(
    r"PROTO|FRAME|STOP|MARK|MEMOIZE|(LONG_BIN|BIN)?(PUT|GET)|NONE|NEWTRUE|NEWFALSE|INT|BININT[12]?|LONG1?|(BIN)?FLOAT"
    r"|UNICODE|(SHORT_)?BINUNICODE8?|(EMPTY_)?(LIST|DICT)|APPENDS?|SETITEMS?"
)
_PLAIN_ONLY = "Only lists, dicts, strings and numbers are read, as anything else could run code."


class PickleReader:
    """A flat list of ids streams as documents. Any other list is loaded whole, and its items are the records."""

    seekable = False

    def __init__(self, stored: StoredFile) -> None:
        self._stored = stored
        self._has_surrogates = False

    def records(self, count: int = 1, only: int | None = None) -> Iterator[Record]:
        separator = self._stored.options.separator
        if header := _FLAT_START.match(next(self._stored.chunks(), b"")):
            yield from documents(self._flat_blocks(header.end()), separator, Shards(count, only, self._stored.size))
            return
        items = self._load()
        shards = Shards(count, only, lambda: len(items))
        if set(map(type, items)) == {int}:
            yield from documents(self._listed_blocks(items), separator, shards)
            return
        for index in range(shards.start, min(shards.stop, len(items))):
            is_spoilt = self._has_surrogates and has_lone_surrogate(items[index])
            yield Record(shards.of(index), index + 1, LONE_SURROGATE if is_spoilt else items[index])

    def _flat_blocks(self, header_size: int) -> Iterator[Block]:
        pending, first, start, end = array("q"), 0, 0, 0
        for opcodes, end in self._int_runs(header_size):
            # The pattern lets through nothing but ints, so the C unpickler is safe to decode them.
            pending.fromlist(pickle.loads(b"(" + opcodes + b"l."))
            if len(pending) >= BLOCK:
                yield Block(first, np.frombuffer(pending[:BLOCK], np.int64), range(start, end))
                pending, first, start = pending[BLOCK:], first + BLOCK, end
        if pending:
            yield Block(first, np.frombuffer(pending, np.int64), range(start, end))

    def _int_runs(self, header_size: int) -> Iterator[tuple[bytes, int]]:
        """Each run of int opcodes, with the offset at which it ends."""
        buffer, base, at = b"", 0, header_size
        for chunk in itertools.chain(self._stored.chunks(), [b""]):
            buffer += chunk
            # A run that a chunk's end may have cut waits, so that offsets do not depend on where chunks end.
            settled = len(buffer) - _LONGEST_STEP if chunk else len(buffer)
            while at < settled and (step := _FLAT_STEP.match(buffer, at)):
                at = step.end()
                if step[1]:
                    yield step[1], base + at
            buffer, base, at = buffer[at:], base + at, 0
            if len(buffer) > _LONGEST_STEP:
                break
        if buffer.startswith(pickle.STOP):
            self._refuse_more(buffer[1:])
        elif buffer[:1] in b"MKJ\x8a\x95" and len(buffer) < _LONGEST_INT:
            raise self._stored.damaged("pickle", "it ends inside its list")
        else:
            raise self._stored.fault(f"starts as a list of ids, but byte {base:,} is not an integer of 64 bits.")

    def _listed_blocks(self, ids: list[int]) -> Iterator[Block]:
        for first in range(0, len(ids), BLOCK):
            try:
                block = np.array(ids[first : first + BLOCK], np.int64)
            except OverflowError as error:
                raise self._stored.fault("holds an id that is not an integer of 64 bits.") from error
            yield Block(first, block, range(first, first + len(block)))

    def _load(self) -> list[Any]:
        data = bytearray().join(self._stored.chunks())
        try:
            with warnings.catch_warnings(action="ignore"):
                self._screen(data)
                items = _PlainUnpickler(io.BufferedReader(io.BytesIO(data))).load()
        except UserError:
            raise
        except Exception as error:  # pickle documents no closed list of what a damaged file raises.
            raise self._stored.damaged("pickle", error) from error
        if not isinstance(items, list):
            raise self._stored.fault(f"holds a {type(items).__name__}. Save the records or the ids as one list.")
        self._stored.check_expansion(self._measure(items, 0, {})[0], len(data))
        return items

    def _screen(self, data: bytearray) -> None:
        """Refuse what is not plain before any of it is built, and what makes the unpickler reserve memory."""
        stream = io.BytesIO(data)
        for opcode, argument, _ in pickletools.genops(stream):
            end = stream.tell()
            if not _PLAIN_OPCODE.fullmatch(opcode.name):
                raise self._stored.fault(f"is a pickle with the instruction {opcode.name}. {_PLAIN_ONLY}")
            if opcode.name.endswith("PUT") and int(argument or 0) > end:
                raise self._stored.damaged("pickle", f"memo index {argument} is out of range")
            if opcode.name == "FRAME":
                # Frames are only a hint, and a false length would make the unpickler read what was not screened.
                data[end - 8 : end] = bytes(8)
            if isinstance(argument, str):
                self._stored.check_record_size(len(encoded := argument.encode(errors="surrogatepass")))
                self._has_surrogates |= not is_utf8(encoded)
            if opcode.name != "STOP" and (ints := _INTS.match(data, end)):
                stream.seek(ints.end())
        self._refuse_more(stream.read(1))

    def _measure(self, value: Any, depth: int, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
        """A value's size and height with every shared part written out, which a few bytes can make endless."""
        if not isinstance(value, list | dict):
            return 1 + (len(value) if isinstance(value, str) else 0), 0
        deepest = self._stored.options.max_nesting
        if id(value) not in known and depth <= deepest:
            children = [*value, *value.values()] if isinstance(value, dict) else value
            if set(map(type, children)) <= {int}:
                known[id(value)] = 1 + len(children), 1
            else:
                sizes, heights = zip(*(self._measure(child, depth + 1, known) for child in children), strict=True)
                known[id(value)] = 1 + sum(sizes), 1 + max(heights)
        # The list of all records is at depth 0, and no part of a record.
        if depth > deepest or depth + known[id(value)][1] > deepest + 1:
            raise self._stored.fault(
                f"is a pickle that contains itself, or is nested more than {deepest} deep. "
                "If that is meant, raise max_nesting."
            )
        if depth == 1:
            self._stored.check_record_size(known[id(value)][0])
        return known[id(value)]

    def _refuse_more(self, rest: bytes) -> None:
        if rest:
            raise self._stored.fault("holds more than one pickle. Save the records or the ids as one list.")


class _PlainUnpickler(pickle.Unpickler):
    """The second line of defence, behind the screening of opcodes."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it names a global")

    def persistent_load(self, identifier: Any) -> NoReturn:
        raise pickle.UnpicklingError("it has a persistent id")
