"""Records of a text, or a pair of texts, with a label."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import orjson
from transformers import PreTrainedTokenizerBase

from lightning_llm.data.corpus import Corpus
from lightning_llm.data.encoding import UNHASHED, Columns, Dropped, Example, Outcome
from lightning_llm.data.formats import Malformed, place
from lightning_llm.data.hashing import digest, tokenizer_digest
from lightning_llm.data.sources.source import Source, preferred
from lightning_llm.data.stats import DataStats
from lightning_llm.data.values import parsed
from lightning_llm.text.fields import find_text, folded, names_of, text_fields
from lightning_llm.text.labels import Labels, name_of

_LABELS = ("label", "labels", "class", "category", "target", "score")
_PAIRS = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("text1", "text2"), ("text_a", "text_b"), ("question", "sentence"), ("question", "passage")),
)
_SHARDS_AT_ONCE = 8


class _Read(NamedTuple):
    texts: tuple[str, ...]
    label: Any


class LabelledEncoder:
    """Examples of `input_ids` and `token_type_ids` as transformers' `pipeline` makes them, and of the label as JSON.

    The label has no say in which records are copies. With `labels`, one that they do not know is malformed. Only where
    a label `is_optional` may a record have none, and it is then no target.
    """

    separator = None

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int, labels: Labels | None, is_optional: bool
    ) -> None:
        self.key = digest("labelled", tokenizer_digest(tokenizer), max_length, labels, is_optional)
        # Truncating changes a tokenizer's own settings, which an export would keep.
        self._tokenizer, self._max_length = deepcopy(tokenizer), max_length
        self._labels, self._is_optional = labels, is_optional

    def fields(self, source: Source) -> tuple[str, ...]:
        return (*text_fields(source), *(name for pair in _PAIRS for name in pair), *_LABELS)

    def encode(self, values: Sequence[Any], source: Source) -> list[Outcome]:
        records = [self._read(value, source) for value in values]
        examples: dict[int, Outcome] = {}
        for size in (1, 2):
            own = {
                number: each for number, each in enumerate(records) if isinstance(each, _Read) and len(each[0]) == size
            }
            examples |= dict(zip(own, self._examples(list(own.values())), strict=True))
        return [examples[number] if isinstance(each, _Read) else each for number, each in enumerate(records)]

    def _examples(self, records: list[_Read]) -> list[Outcome]:
        if not records:
            return []
        sides: list[Any] = [list(side) for side in zip(*(record.texts for record in records), strict=True)]
        encoded, outcomes = self._tokenizer(*sides, verbose=False), list[Outcome]()
        for number, (texts, label) in enumerate(records):
            own = {name: rows[number] for name, rows in encoded.items()}
            notes: tuple[str, ...] = ("without a label",) * (label is None)
            if len(own["input_ids"]) > self._max_length:
                own = dict(self._tokenizer(*texts, truncation=True, max_length=self._max_length))
                notes += ("truncated",)
            ids = np.array(own["input_ids"], np.int32)
            types, as_json = np.array(own.get("token_type_ids", ids * 0), np.uint8), orjson.dumps(label)
            columns: Columns = {"input_ids": ids, "token_type_ids": types, UNHASHED: np.frombuffer(as_json, np.uint8)}
            outcomes.append(Example(columns, len(ids), int(label is not None), notes) if len(ids) else Dropped("empty"))
        return outcomes

    def _read(self, record: Any, source: Source) -> _Read | Dropped | Malformed:
        fields = folded(record) if isinstance(record, dict) else {}
        texts = [find_text(each, source) for each in _texts_of(record, fields, source)]
        if faults := [text for text in texts if not isinstance(text, str)]:
            return faults[0]
        given = (fields[name] for name in preferred(source, _LABELS) if name in fields)
        label = _label(next(given, None))
        if isinstance(label, dict) or (isinstance(label, list) and not all(map(_is_single, label))):
            return Malformed("broken label", f"a label must be a name, a number or a list of them: {label!r:.60}")
        if label is None and not self._is_optional:
            way_out = "Give the field's name in columns, as in {stars: label}"
            return Malformed("no label", f"looked for a label, and found {names_of(fields)}. {way_out}")
        try:
            if self._labels is not None and label is not None:
                self._labels.target(label)
        except ValueError as error:
            # The Hub's test sets hide their labels as -1.
            if not (self._is_optional and name_of(label) == "-1"):
                return Malformed("unknown label", str(error))
            label = None
        return _Read(tuple(map(str, texts)), label)


def label_of(record: Columns) -> Any:
    """Of an encoded record, or None if it has none."""
    return orjson.loads(record[UNHASHED].tobytes())


def labels_in(corpus: Corpus) -> list[tuple[Any, str]]:
    """The distinct labels of all its files, each with its first place, whatever a mix or `val_size` later takes."""
    found: dict[bytes, str] = {}
    stats = DataStats()
    for start in range(0, len(corpus.shards), _SHARDS_AT_ONCE):
        for shard in corpus.preparer.open(corpus.shards[start : start + _SHARDS_AT_ONCE]):
            stats += shard.remarks() + DataStats(len(shard))
            for row in range(len(shard)):
                if (label := shard.columns(row)[UNHASHED].tobytes()) not in found:
                    found[label] = place(*shard.origin(row))
    stats.require_few_malformed(corpus.options.max_bad_fraction)
    if not found:
        # Reading an epoch raises the error that says why no record is left.
        list(corpus.epoch())
    return [(orjson.loads(label), where) for label, where in found.items()]


def _texts_of(record: Any, fields: dict[str, Any], source: Source) -> list[Any]:
    """Each as `find_text` takes it. What `columns` or `text_field` has chosen comes before other names."""
    if source.text_field or fields.keys() & text_fields(source):
        return [record, *({source.text_field or "text": second} for second in [fields.get("text_pair")] if second)]
    names = next((pair for pair in _PAIRS if fields.keys() >= set(pair)), ("sentence",) * ("sentence" in fields))
    return [{"text": fields[name]} for name in names] or [record]


def _label(value: Any) -> Any:
    """As JSON holds it. A table writes a list as text, and a missing label as an empty cell or as NaN."""
    if isinstance(value, str):
        return (parsed(value) if value.lstrip().startswith("[") else value) if value.strip() else None
    if isinstance(value, np.ndarray):
        return value.tolist()
    if value is None or value != value:
        return None
    return value if isinstance(value, list | dict) or _is_single(value) else str(value)


def _is_single(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 2**63)
