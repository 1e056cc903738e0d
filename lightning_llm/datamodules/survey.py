"""Looking at the data without training on it."""

from collections import Counter
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from lightning_llm.engine.corpus import Corpus
from lightning_llm.engine.dataset import IGNORE, Batch
from lightning_llm.engine.tally import as_report

Sample = list[tuple[str, bool]]
"""A sequence as stretches of text, each with whether it is trained on."""


def survey(corpus: Corpus) -> dict[str, Any]:
    """The counts of a whole epoch. `lengths` holds the number of records up to each power of two."""
    histogram: Counter[int] = Counter()
    for opened in corpus.epoch():
        histogram.update(dict(enumerate(np.bincount(np.ceil(np.log2(opened.window.lengths)).astype(int)).tolist())))
    lengths = {str(2**power): count for power, count in sorted(histogram.items()) if count}
    return {**as_report(opened.tallies), "lengths": lengths}


def samples_of(batch: Batch, tokenizer: PreTrainedTokenizerBase) -> list[Sample]:
    ids, labels = batch["input_ids"].flatten().tolist(), batch["labels"].flatten().tolist()
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    samples = []
    for start, stop in pairwise([*starts, len(ids)]):
        runs = groupby(range(start, stop), key=lambda index: labels[index] != IGNORE)
        samples.append([(str(tokenizer.decode([ids[i] for i in run])), trained) for trained, run in runs])
    return samples
