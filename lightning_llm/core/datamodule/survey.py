"""Looking at the data without training on it: what `report` and `preview` return."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import cycle, groupby, pairwise
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from lightning_llm.core.datamodule.tables import Bar, Cell, Sample, Table, Tabular
from lightning_llm.data.corpus import Corpus
from lightning_llm.data.dataset import IGNORE, Batch
from lightning_llm.data.encoding import Columns
from lightning_llm.data.selection import Pair
from lightning_llm.data.stats import as_report
from lightning_llm.errors import UserError

_LONGEST_STRETCH = 600
_PLACES_OF_A_REASON = 3
_PAIRS_SHOWN = 5


class Report(Tabular, dict[str, Any]):
    """The counts of `train`, with those of `val` and `test` under these keys. `unit` is what `tokens` counts."""

    def __init__(self, corpora: Iterable[tuple[str, Corpus]], unit: str, text_of: Callable[[Columns], str]) -> None:
        counts = {split: _counts_of(corpus, text_of) for split, corpus in corpora}
        super().__init__(counts.pop("train") | counts)
        self._unit = unit

    def _tables(self) -> Iterator[Table]:
        return tables_of_report(self, self._unit)


def tables_of_report(report: Mapping[str, Any], unit: str) -> Iterator[Table]:
    """A run's own report has no `lengths`."""
    for split, counts in [("train", report), *((name, report[name]) for name in ("val", "test") if name in report)]:
        yield _sources(split, counts, unit)
        yield from (_reasons(kind, counts) for kind in ("dropped", "changed") if counts[kind])
        yield from [_near_copies(counts["near_copies"])] if "near_copies" in counts else ()
        yield from [_histogram(counts["lengths"], unit)] if "lengths" in counts else ()


class Preview(Tabular, list[Sample]):
    """`roles` name the samples in turn, where they come in groups such as a pair."""

    def __init__(self, samples: Iterable[Sample], roles: Sequence[str]) -> None:
        super().__init__(samples)
        self._roles = roles

    def _tables(self) -> Iterator[Table]:
        rows: list[list[Cell]] = [
            [f"{place // len(self._roles) + 1} {role}".strip(), [(_shortened(text), on) for text, on in sample]]
            for place, (role, sample) in enumerate(zip(cycle(self._roles), self))
        ]
        yield Table(["sample", [("trained", True), (", not trained", False)]], "ll", rows)


def samples_of(batch: Batch, tokenizer: PreTrainedTokenizerBase) -> list[Sample]:
    if missing := [name for name in ("input_ids", "position_ids", "labels") if name not in batch]:
        raise UserError(f"A preview shows packed rows, but collate gives no {missing[0]}. Iterate train_dataloader().")
    ids, labels = batch["input_ids"].flatten().tolist(), batch["labels"].flatten().tolist()
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    samples = []
    for start, stop in pairwise([*starts, len(ids)]):
        runs = groupby(range(start, stop), key=lambda index: labels[index] != IGNORE)
        samples.append([(str(tokenizer.decode([ids[i] for i in run])), trained) for trained, run in runs])
    return samples


def _counts_of(corpus: Corpus, text_of: Callable[[Columns], str]) -> dict[str, Any]:
    """Of a whole epoch. `lengths` holds the number of records up to each power of two."""
    histogram: Counter[int] = Counter()
    pairs: list[dict[str, Any]] = []
    for opened in corpus.epoch():
        shown = opened.pairs[:: max(len(opened.pairs) // _PAIRS_SHOWN, 1)][: _PAIRS_SHOWN - len(pairs)]
        pairs += [_with_texts(pair, corpus, text_of) for pair in shown]
        histogram.update(dict(enumerate(np.bincount(np.ceil(np.log2(opened.window.lengths)).astype(int)).tolist())))
    lengths = {str(2**power): count for power, count in sorted(histogram.items()) if count}
    return {**as_report(opened.stats), "lengths": lengths} | ({"near_copies": pairs} if pairs else {})


def _with_texts(pair: Pair, corpus: Corpus, text_of: Callable[[Columns], str]) -> dict[str, Any]:
    def record(place: str, identity: int | None, row: int) -> dict[str, str]:
        shards = [shard for shard in corpus.shards if shard.identity == identity]
        found = [corpus.held_out.shard] if identity is None and corpus.held_out else corpus.preparer.open(shards)
        return {"place": place, "text": "".join(_shortened(text_of(each.columns(row))) for each in found)}

    place, similarity, shard, row = pair.partner
    return {"similarity": similarity, "dropped": record(*pair[:3]), "like": record(place, shard, row)}


def _near_copies(pairs: Sequence[Mapping[str, Any]]) -> Table:
    def cell(record: Mapping[str, str]) -> str:
        return f"{record['place']}\n{record['text']}\n"

    rows = [[f"{pair['similarity']:.0%}", cell(pair["dropped"]), cell(pair["like"])] for pair in pairs]
    return Table(["alike", "dropped as a near copy", "of"], "rll", rows)


def _sources(split: str, counts: Mapping[str, Any], unit: str) -> Table:
    def row(label: str, stats: Mapping[str, Any]) -> list[str]:
        mix = (f"{stats['share']:.1%}", f"{stats['passes']:.2f}") if "share" in stats else ("", "")
        return [label, *(f"{stats[key]:,}" for key in ("records_read", "records_kept", "tokens")), *mix]

    rows = [row(label, stats) for label, stats in counts["sources"].items()]
    whole = [row("all", counts)] if len(rows) > 1 else []
    return Table([split, "read", "kept", unit, "share", "passes"], "lrrrrr", rows + whole)


def _reasons(kind: str, counts: Mapping[str, Any]) -> Table:
    places = [place for reason in counts[kind] for place in counts["examples"].get(reason, [])[:_PLACES_OF_A_REASON]]
    return Table([kind, "records"], "lr", [[reason, f"{count:,}"] for reason, count in counts[kind].items()], places)


def _histogram(lengths: Mapping[str, int], unit: str) -> Table:
    most = max(lengths.values(), default=1)
    rows: list[list[Cell]] = [[f"{int(limit):,}", f"{count:,}", Bar(count / most)] for limit, count in lengths.items()]
    return Table([f"{unit} up to", "records", ""], "rrl", rows)


def _shortened(text: str) -> str:
    half = _LONGEST_STRETCH // 2
    return text if len(text) <= _LONGEST_STRETCH else f"{text[:half]} [...] {text[-half:]}"
