"""The version of the ordering that a run follows."""

from dataclasses import dataclass

from lightning_llm.data.migrations import ordering_of, packer_of
from lightning_llm.data.planning.ordering import Ordering, OrderSettings
from lightning_llm.data.planning.packing import Packer
from lightning_llm.data.planning.shards import Listing


@dataclass(frozen=True)
class Order:
    """What a run keeps from its start, so that its order outlasts an upgrade and another `cache_limit`."""

    version: int = Ordering.version
    cache_limit: int | None = None

    def ordering(self, listing: Listing, settings: OrderSettings) -> Ordering:
        return ordering_of(self.version)(listing, settings._replace(cache_limit=self.cache_limit))

    def packer(self, of_task: Packer) -> Packer:
        return packer_of(self.version, of_task)
