"""What the data asks of a run: its steps and tokens, its cache, and the micro-batches to trace."""

from dataclasses import dataclass, replace

from lightning_llm.core.datamodule.task import TaskDataModule
from lightning_llm.core.datamodule.worst import WorstBatch
from lightning_llm.data.cache.sizing import cache_needed, prepared_size
from lightning_llm.data.dataset import Batch
from lightning_llm.data.planning.cursor import Cursor
from lightning_llm.data.stream import Stream
from lightning_llm.errors import UserError
from lightning_llm.runtime.batch_info import BatchInfo

# So much of the files is read, as stored. A window is an even sample, so it stands for the rest.
SAMPLE_SIZE = 16_000_000


@dataclass(frozen=True)
class Length:
    """The Trainer's settings of these names."""

    max_steps: int
    max_epochs: int | None
    steps_an_epoch: int | None


@dataclass(frozen=True)
class Workload:
    steps: int | None
    """None if the run has no end."""
    tokens: int | None
    steps_an_epoch: int
    is_counted: bool
    """Whether all the data was read. If not, the counts come from a sample."""
    prepared_bytes: int
    least_cache_bytes: int
    first: Batch
    worst: WorstBatch


def workload_of(data: TaskDataModule, step_size: int, accumulation: int, length: Length) -> Workload:
    """`data` is used up, since a large corpus is read in other windows than its own."""
    pipeline = data.data_pipeline
    ordering = pipeline.stream().corpus.ordering
    if not (is_counted := sum(shard.size for shard in ordering.shards) <= SAMPLE_SIZE):
        window_size = min(pipeline.options.window_size, SAMPLE_SIZE)
        pipeline.options = replace(pipeline.options, window_size=window_size, val_size=None)
        pipeline.start_over({})
    corpus = pipeline.stream().corpus
    stream = Stream(corpus, pipeline.stream().packer, prefetch=False)
    stream.repeats = data.steps_per_batch()
    tokens: list[int] = []
    done = 1.0
    for step, micro_batches in stream.steps(Cursor(), step_size, 0, 1):
        if not tokens:
            info = BatchInfo(micro_batches[0], step)
            first, worst = data.trial_batch(info), data.worst_batch(info, accumulation)
        tokens.append(step.tokens)
        if not is_counted and step.after.start != step.before.start:
            done = min(step.epochs_done, 1)
            break
    if not tokens:
        raise UserError("No record of train is left to train on. `lightning-llm inspect` says why.")
    steps, total = _of_run(tokens, epoch := round(len(tokens) / done), length)
    sizes = prepared_size(ordering, corpus.preparer), cache_needed(ordering, corpus.preparer)
    return Workload(steps, total, epoch, is_counted, *sizes, first, worst)


def _of_run(tokens: list[int], steps_an_epoch: int, length: Length) -> tuple[int | None, int | None]:
    """From the tokens of the first steps, or of all in the first epoch. Later epochs are taken to be the same."""

    def tokens_of(steps: int) -> int:
        return sum(tokens[:steps]) if steps <= len(tokens) else round(sum(tokens) * steps / len(tokens))

    epoch = min(steps_an_epoch, length.steps_an_epoch or steps_an_epoch)
    limits = [length.max_steps, -1 if length.max_epochs is None else length.max_epochs * epoch]
    if (steps := min((limit for limit in limits if limit >= 0), default=None)) is None:
        return None, None
    return steps, steps // epoch * tokens_of(epoch) + tokens_of(steps % epoch)
