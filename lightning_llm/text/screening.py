"""The screen for near duplicates and benchmarks that a corpus's options ask for."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from lightning_llm.data.cleaning.benchmarks import read_benchmarks
from lightning_llm.data.cleaning.screen import Screen
from lightning_llm.data.options import CorpusOptions
from lightning_llm.data.sources.listing import Listed
from lightning_llm.text.tokenization.bulk import BulkTokenizer


def screen_for(
    options: CorpusOptions, benchmarks: Sequence[Listed], tokenizer: PreTrainedTokenizerBase | None
) -> Screen | None:
    """The tokenizer gives the text of records that are token ids."""
    if options.matcher is None and not benchmarks:
        return None
    reading = options.cache(), options.decontaminate_words, options.max_bad_fraction
    runs = read_benchmarks(benchmarks, *reading) if benchmarks else None
    return Screen(options.matcher is not None, runs, None if tokenizer is None else BulkTokenizer(tokenizer).decode)
