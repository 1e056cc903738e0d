"""A model's layers: the units in which its weights are sharded, quantised and exported."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The members of lists, unless they share weights with the rest."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))

    def stands_alone(layer: nn.Module) -> bool:
        own = Counter(id(weight) for _, weight in layer.named_parameters(remove_duplicate=False))
        return bool(own) and all(uses[weight] == count for weight, count in own.items())

    def below(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_called = type(child).forward is not nn.Module.forward
            if isinstance(module, nn.ModuleList) and is_called and stands_alone(child):
                yield child
            else:
                yield from below(child)

    return list(below(model))
