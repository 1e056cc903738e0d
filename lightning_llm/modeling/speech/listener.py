"""What every kind of recogniser can do with a batch."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_llm.audio.batches import pad_waveforms
from lightning_llm.audio.frontend import Frontend
from lightning_llm.audio.reading import Samples
from lightning_llm.audio.subtitles import Timed
from lightning_llm.modeling.fake import is_faking
from lightning_llm.modeling.transfer import send

Batch = Mapping[str, Any]

# In the scripts of Chinese and Japanese, each character is timed by itself, with the punctuation that follows it.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"\s*(?:[^\w\s]*[{_UNSPACED}][^\w\s]*|[^\s{_UNSPACED}]+)")


class Decoding(NamedTuple):
    beam_size: int | None = None
    """None for the model's usual one."""
    times_words: bool = False


class Heard(NamedTuple):
    text: str
    words: Sequence[Timed] = ()
    """Each has the space before it, if there is one, and its times count from the start of the clip."""


class Pass(NamedTuple):
    """A forward pass over clips with their labels. Its tensors have a value for each clip."""

    losses: Tensor
    targets: Tensor
    is_unaligned: Tensor
    heard: Callable[[Decoding], list[Heard]]


class Listener(ABC):
    """Runs a model that it does not own, so one is made for each use: a strategy may swap the model for its shards."""

    model: nn.Module
    frontend: Frontend
    longest_piece = 20.0
    """The seconds that a long recording is cut into."""
    joins_pieces = True
    """Whether a piece of a long recording may reach across short pauses."""
    window = 0
    """The frames that each clip is padded to."""

    @abstractmethod
    def run(self, batch: Batch) -> Pass: ...

    @abstractmethod
    def hear(self, batch: Batch, decoding: Decoding) -> list[Heard]:
        """Of a batch without labels."""

    def batch_of(self, clips: list[Samples], languages: Sequence[object]) -> dict[str, Any]:
        """`languages` are as the user or the clips' records state them."""
        return pad_waveforms(clips, self.frontend.fbank)

    @property
    def weight(self) -> Tensor:
        """Has the device and the dtype that inputs need."""
        return next(weight for weight in self.model.parameters() if weight.is_floating_point())

    def send(self, tensor: Tensor) -> Tensor:
        return send(tensor, self.weight.device)


def timed_words(spell: Callable[[list[int]], str], ids: list[int], times: Sequence[tuple[float, float]]) -> list[Timed]:
    """From the start and end of each token. A token may hold only a part of a character."""
    texts = [spell(ids[: n + 1]) for n in range(len(ids))]
    begun, whole = (list(accumulate((len(text.rstrip(cut)) for text in texts), max)) for cut in ("", "\ufffd"))
    words: list[Timed] = []
    for found in _WORD.finditer(spell(ids)):
        own = found[0].lstrip()
        first = bisect_left(begun, found.end() - len(own) + 1)
        last = min(bisect_left(whole, found.end()), len(ids) - 1)
        words.append(Timed(times[first][0], times[last][1], " " * (own != found[0] or not words) + own))
    return words


@contextmanager
def numpy_following_torch() -> Iterator[None]:
    """transformers' speech models draw their masks from NumPy, whose state no micro-batch's seed would decide."""
    state = np.random.get_state()
    np.random.seed(0 if is_faking() else int(torch.randint(2**31, (), device="cpu")))
    try:
        yield
    finally:
        np.random.set_state(state)
