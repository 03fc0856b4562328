"""The sizes that the scheduler and every rank must agree on."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct, structs

from hisparse.errors import CapacityError, ConfigError
from hisparse.kernels.rows.store import MAX_SLOTS
from hisparse.layout.layout import PAGE_ROWS, Layout
from hisparse.memory.pinned import HostMemory
from hisparse.offload.geometry import Geometry
from hisparse.offload.guest.blocks import BlockPool, BlockSource
from hisparse.offload.host_pages import HostPages
from hisparse.offload.host_rows import HostRows
from hisparse.offload.ledger import Ledger
from hisparse.offload.settings import CacheSettings, Policy
from hisparse.offload.tables import Tables
from hisparse.units import GIB, format_bytes


class GuestSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """What an engine's user chooses. `CacheSettings` describes all but the first."""

    host_pool_gib: Annotated[float, Meta(gt=0, le=1 << 14)]
    hot_rows: int | None = None
    policy: Policy = "decayed"
    offload: Literal["auto", "always"] = "auto"
    verify_rows: Annotated[float, Meta(ge=0, le=1)] = 0


class Plan(Struct, frozen=True):
    geometry: Geometry
    host_pages: int

    @classmethod
    def of(
        cls,
        layout: Layout,
        settings: GuestSettings,
        requests: int,
        tokens: int,
        queries: int,
        copies: float = 1,
    ) -> "Plan":
        """`host_pool_gib` pays for `copies` of the pool: several engines, or a fraction of the layers."""
        if not layout.groups:
            raise ConfigError(f"{layout.name} has no layer that selects rows, so nothing to offload")
        cache = CacheSettings(
            max_requests=requests,
            max_tokens=tokens,
            offload="always",
            hot_rows=settings.hot_rows,
            max_queries=queries,
            policy=settings.policy,
            staging_rows=max(layout.pages(tokens) * PAGE_ROWS, layout.top_k),
            verify_rows=settings.verify_rows,
        )
        pages = int(settings.host_pool_gib * GIB / copies) // layout.host_page_bytes
        if pages * PAGE_ROWS >= MAX_SLOTS:
            raise ConfigError("the host pool is too large: int32 slots cannot address its rows")
        if pages < (least := layout.pages(tokens) + 1):
            raise CapacityError(
                f"host_pool_gib is {settings.host_pool_gib:g}, but one request of {tokens:,} tokens needs "
                f"{format_bytes(math.ceil(least * layout.host_page_bytes * copies))}"
                f"{' for the ranks of a node' * (copies > 1)}: raise it, or lower the longest context",
                "host",
                permanent=True,
            )
        # Cached prefixes keep their rows on the host, so even the shortest context is offloadable.
        geometry = Geometry.of(layout, cache)
        return cls(
            structs.replace(geometry, settings=structs.replace(cache, offload=settings.offload)), pages
        )

    def only(self, layers: Iterable[int]) -> "Plan":
        """For the ranks of a pipeline stage. The ledger keeps the whole plan."""
        layout = self.geometry.layout.only(layers)
        sizes = {"page_bytes": layout.page_bytes, "block_bytes": layout.block_bytes()}
        return Plan(structs.replace(self.geometry, layout=layout, **sizes), self.host_pages)

    @property
    def host_bytes(self) -> int:
        return self.host_pages * self.geometry.layout.host_page_bytes

    def host_rows(self, device: torch.device, file: int | None = None) -> HostRows:
        """Pins the host pool. Ranks share one by passing descriptors of the same file of `host_bytes`."""
        return HostRows(self.geometry.layout, HostMemory(self.host_bytes, device, file=file))

    def ledger(self, pool: BlockPool, block_bytes: int, calm_steps: int = 0) -> Ledger:
        tables = Tables(self.geometry)
        source = BlockSource(self.geometry, tables, pool, block_bytes)
        return Ledger(self.geometry, tables, HostPages(self.host_pages), source, calm_steps=calm_steps)
