"""Continuous batching: rows leave a batch as they stop, and waiting prompts take their place."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_llm.modeling import lockstep
from lightning_llm.modeling.generation.decoding import Decoder, Room
from lightning_llm.modeling.generation.sampling import Dice, draw
from lightning_llm.modeling.transfer import has_queue, send

# A GPU draws this many tokens before the host looks for stop tokens among them. The draws are the same either way.
_TOKENS_A_READ = 16
# Taking in prompts costs a pass, so it waits until this share of the rows is free.
_FREE_SHARE = 0.125
_PROMPT_TOKENS_A_PASS = 16_384


class Group(NamedTuple):
    """A prompt, and the lists that its completions go into. They are rows `first` and on of `Dice(*dice)`."""

    ids: Tensor
    limit: int
    completions: list[list[int]]
    dice: tuple[int, int]
    first: int


@dataclass
class _Row:
    completion: list[int]
    left: int
    """How many more tokens it may get."""
    dice: Dice
    place: int


def spare_group() -> Group:
    """For a rank that has nothing to sample, and takes part in a sharded model's passes."""
    return Group(torch.zeros(1, dtype=torch.long), 0, [[]], (1, 0), 0)


class Batch:
    """Completes groups of equally many rows. What a row draws does not depend on when, or beside which, it runs."""

    def __init__(
        self,
        model: nn.Module,
        new_decoder: Callable[[Room], Decoder],
        room: Room,
        weights: Callable[[Tensor], Tensor],
        stops: Container[int],
    ) -> None:
        """`weights` turns logits into the chances of the tokens."""
        self._model, self._new_decoder, self._room, self._weights, self._stops = (
            model,
            new_decoder,
            room,
            weights,
            stops,
        )
        self._decoder = new_decoder(room)
        self._rows: list[_Row] = []
        self._tokens = torch.zeros(0)

    def complete(self, groups: Sequence[Group]) -> None:
        waiting = deque(groups)
        while True:
            left = max((row.left for row in self._rows), default=0)
            lots = self._next_lots(waiting, is_busy=left > 0)
            wanted = max([left, *(group.limit for lot in lots for group in lot)])
            most_left, passes, wanted = lockstep.most_of_each(self._model, [left, len(lots), wanted])
            if most_left and not self._decoder.refills:
                lots, passes, wanted = [], 0, most_left
            if not most_left and not passes:
                return
            logits = [self._decoder.advance(self._tokens)] if most_left else []
            if passes and not left:
                del self._decoder
                self._decoder, self._rows, logits = self._new_decoder(self._room), [], []
            for _ in (group for lot in lots for group in lot):
                waiting.popleft()
            self._sample(torch.cat(logits + self._admit(lots, passes)) if passes else logits[0], wanted)

    def _next_lots(self, waiting: deque[Group], is_busy: bool) -> list[list[Group]]:
        """The first groups for which there is room, in lots that each take one pass."""
        free = self._room.rows - len(self._rows) * is_busy
        lots: list[list[Group]] = []
        tokens = 0
        for group in waiting if not is_busy or free >= _FREE_SHARE * self._room.rows else ():
            if (free := free - len(group.completions)) < 0:
                break
            tokens += len(group.ids)
            if not lots or (tokens > _PROMPT_TOKENS_A_PASS and self._decoder.refills):
                lots.append([])
                tokens = len(group.ids)
            lots[-1].append(group)
        return lots

    def _admit(self, lots: list[list[Group]], passes: int) -> list[Tensor]:
        """Rows that begin together roll their dice together. A later one gets its own, from the first roll on."""
        lots = lots or [[spare_group()]] * (not self._rows)
        dice = {group.dice: Dice(*group.dice) for lot in lots for group in lot}
        for group in (group for lot in lots for group in lot):
            places = enumerate(group.completions, group.first)
            self._rows += [_Row(completion, group.limit, dice[group.dice], place) for place, completion in places]
        logits = [self._decoder.admit([group.ids for group in lot], len(lot[0].completions)) for lot in lots]
        for _ in range(passes - len(lots)):
            self._new_decoder(Room(1, 2, 1)).admit([spare_group().ids], 1)
        return logits

    def _sample(self, logits: Tensor, most: int) -> None:
        """Draw tokens until the host reads them, and then drop the rows that have stopped."""
        # The ranks of a sharded model also ask each other whether they have finished, which is a second read.
        interval = _TOKENS_A_READ * (1 + lockstep.is_sharded(self._model)) if has_queue(logits.device) else 1
        dice = list(dict.fromkeys(row.dice for row in self._rows))
        offsets = dict(zip(dice, accumulate((each.count for each in dice), initial=0), strict=False))
        places, unread = torch.tensor([offsets[row.dice] + row.place for row in self._rows]), list[Tensor]()
        for _ in range(min(interval, most)):
            weights = self._weights(self._decoder.advance(unread[-1]) if unread else logits)
            unread.append(draw(weights, torch.cat([each.roll(weights.shape[1]) for each in dice])[places]))
        for row, drawn in zip(self._rows, torch.stack(unread, 1).tolist(), strict=True):
            self._extend(row, drawn[: row.left])
        # One row always stays, since a finished rank still takes part in a sharded model's passes.
        order = self._decoder.keep([place for place, row in enumerate(self._rows) if row.left] or [0])
        self._tokens = (
            unread[-1] if len(order) == len(self._rows) else unread[-1][send(torch.tensor(order), logits.device)]
        )
        self._rows = [self._rows[place] for place in order]

    def _extend(self, row: _Row, drawn: list[int]) -> None:
        stop = next((place for place, token in enumerate(drawn) if token in self._stops), None)
        row.completion += drawn if stop is None else drawn[: stop + 1]
        row.left = row.left - len(drawn) if stop is None else 0
