"""A loader that plans in the rank's own process and leaves only collating to workers."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_llm.data.dataset import Batch, Collate, make_batch
from lightning_llm.data.stream import Unit
from lightning_llm.runtime.batch_info import BatchInfo
from lightning_llm.runtime.callbacks.signals import spare_worker

_Work = tuple[list[Unit], int, bool]


class BatchLoader:
    """Yields the batch of each micro-batch that `infos()` gives, with its info under the key `batch_info`.

    It is no DataLoader itself, so Lightning adds no distributed sampler to what is already divided between ranks.
    `group_size` batches of a step are made before the first is handed out, whose info shows the others.
    """

    def __init__(
        self,
        infos: Callable[[], Iterator[BatchInfo]],
        collate: Collate,
        workers: int,
        pin_memory: bool,
        group_size: int,
    ) -> None:
        # Lightning sets this off with every loader that it is handed, and a user can do nothing about it.
        warnings.filterwarnings("ignore", ".*LeafSpec.*is deprecated")
        self._infos = infos
        self._collate = collate
        self._workers = workers
        self._pin_memory = pin_memory
        self._group_size = group_size

    def __iter__(self) -> Iterator[Batch]:
        under_way: deque[BatchInfo] = deque()

        def work() -> Iterator[_Work]:
            for info in self._infos():
                units, info.micro_batch = info.micro_batch.read(), info.micro_batch.released()
                info.records, info.pieces = len(units), sum(map(len, units))
                under_way.append(info)
                yield units, info.micro_batch.seed, info.micro_batch.is_filler

        # Its own generator keeps the DataLoader from drawing on the global one.
        loader = DataLoader(
            _Collator(self._collate),
            batch_size=None,
            sampler=work(),
            collate_fn=dict,
            num_workers=self._workers,
            worker_init_fn=spare_worker,
            pin_memory=self._pin_memory,
            generator=torch.Generator(),
        )
        group: list[Batch] = []
        for batch in loader:
            group.append(batch | {"batch_info": (info := under_way.popleft())})
            if info.ends_step or len(group) == self._group_size:
                yield from _linked(group)
                group = []
        yield from _linked(group)


def _linked(group: list[Batch]) -> list[Batch]:
    for place, batch in enumerate(group):
        batch["batch_info"].ahead = None if place else group[1:]
    return group


class _Collator(Dataset[Batch]):
    def __init__(self, collate: Collate) -> None:
        self._collate = collate

    def __getitem__(self, work: _Work) -> Batch:
        return make_batch(self._collate, *work)
