"""Finding the values in JSON that is not one value a line, with only a few of them in memory."""

import json
import re
from collections.abc import Iterator

from lightning_llm.data.formats.lines import Line, TextFile

_BETWEEN_VALUES = re.compile(r"[ \t\r\n,]*+")
_LANDMARK = re.compile(r'"(?:[^"\\\r\n]++|\\.)*+"?|[\[\]{},]|[\r\n][ \t]*+')
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}
# A number, word or escape that the end of the buffer cuts is misread no further back than this.
_MARGIN = 16
_WIDEST_INDENT = 64
# Only a value's end is wanted, so numbers are not converted.
_DECODER = json.JSONDecoder(parse_int=len, parse_float=len)
# Far beyond any max_nesting. Seeking the end of a value that opens more brackets could take minutes.
_HOPELESS_DEPTH = 100_000


class _Buffer(str):
    """A `JSONDecodeError` finds its line and column in the text before it, which would cost a pass for each fault."""

    def count(self, *_: object) -> int:
        return 0

    rfind = count


class JsonScanner:
    """Yields each value's offset, position and bytes, a broken value too.

    The position is the line, or the item where the whole file is one line. The buffer holds the bytes as Latin-1:
    an index is then an offset, and invalid UTF-8 is left for the parser of that one value to find.
    """

    def __init__(self, file: TextFile) -> None:
        self._stored = file.stored
        self._chunks = file.chunks()
        self._newline = next((end for end in "\n\r" if end.encode() in file.head.strip()), None)
        self._buffer = ""
        self._base = 0
        self._at = 0
        self._position = 1
        self._ended = False

    def values(self) -> Iterator[Line]:
        """Values that follow one another."""
        while self._next_character():
            yield self._take_value()

    def items(self) -> Iterator[Line]:
        """The items of the one array."""
        self._next_character()
        self._advance(self._at + 1)
        while (character := self._next_character()) != "]":
            if not character:
                raise self._stored.damaged("JSON", "its array is never closed")
            yield self._take_value()
        self._advance(self._at + 1)
        if self._next_character():
            raise self._stored.damaged("JSON", f"more follows its array, at byte {self._base + self._at}")

    def _next_character(self) -> str:
        """Move to the start of the next value. Empty at the end of the file."""
        while True:
            if gap := _BETWEEN_VALUES.match(self._buffer, self._at):
                self._advance(gap.end())
            if self._at < len(self._buffer) or self._ended:
                return self._buffer[self._at : self._at + 1]
            self._read_more()

    def _take_value(self) -> Line:
        while (end := self._value_end()) is None:
            self._read_more()
        self._stored.check_record_size(end - self._at)
        span = self._base + self._at, self._position, self._buffer[self._at : end].encode("latin-1")
        self._advance(end)
        self._position += self._newline is None
        return span

    def _value_end(self) -> int | None:
        """The index at which the current value ends. None if more of the file is needed to tell."""
        try:
            _, end = _DECODER.raw_decode(self._buffer, self._at)
        except json.JSONDecodeError as error:
            reached = len(self._buffer) if error.msg.startswith("Unterminated string") else error.pos
            return self._broken_value_end() if self._is_settled(reached) else None
        except RecursionError:
            return self._broken_value_end()
        return end if self._is_settled(end) else None

    def _broken_value_end(self) -> int | None:
        """Where a broken value's brackets close, or else the line end before a line that starts as its own does."""
        before = self._buffer[max(0, self._at - _WIDEST_INDENT) : self._at]
        opening = re.split("[\r\n]", before)[-1] + self._buffer[self._at]
        depth = _DEPTH_CHANGE.get(self._buffer[self._at], 0)
        for landmark in _LANDMARK.finditer(self._buffer, self._at + (self._buffer[self._at] != '"')):
            symbol, start = self._buffer[landmark.start()], landmark.start()
            if not self._is_settled(landmark.end() + len(opening)):
                return None
            if depth <= 0 and symbol in ",]\r\n":
                return start
            if symbol in "\r\n" and self._buffer.startswith(opening, start + 1):
                return start
            depth += _DEPTH_CHANGE.get(symbol, 0)
            if depth > _HOPELESS_DEPTH:
                raise self._stored.fault(f"is JSON nested more than {depth - 1:,} deep, far beyond max_nesting.")
            if depth == 0 and symbol in "]}":
                return landmark.end()
        return len(self._buffer) if self._ended else None

    def _is_settled(self, index: int) -> bool:
        return self._ended or index + _MARGIN < len(self._buffer)

    def _advance(self, index: int) -> None:
        if self._newline:
            self._position += str.count(self._buffer, self._newline, self._at, index)
        self._at = index

    def _read_more(self) -> None:
        """Read at least as much again as is pending, so that a long value is parsed a few times only."""
        pending = len(self._buffer) - self._at
        self._stored.check_record_size(pending - _MARGIN - _WIDEST_INDENT)
        wanted = min(pending, self._stored.options.max_record_size - pending)
        dropped = max(0, self._at - _WIDEST_INDENT)
        parts = [self._buffer[dropped:]]
        for chunk in self._chunks:
            parts.append(chunk.decode("latin-1"))
            if (wanted := wanted - len(chunk)) < 0:
                break
        else:
            self._ended = True
        self._buffer, self._base, self._at = _Buffer("".join(parts)), self._base + dropped, self._at - dropped
