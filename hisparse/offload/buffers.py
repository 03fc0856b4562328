"""The GPU tensors that a `RowCache` works in, and its views of them."""

from typing import NamedTuple

from torch import Tensor

from hisparse.kernels.rows.resolve import PageTables
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import Layout
from hisparse.offload.geometry import Geometry
from hisparse.offload.tables import table_shapes


class Buffers(NamedTuple):
    """All but the first two are written only while pages are spilled. `HotState` gives the shapes."""

    tables: Tensor  # Flat int32, in the order of the ledger's cells.
    counters: Tensor
    staging: RowStore
    position_of: Tensor
    age: Tensor
    clock: Tensor


def table_views(geometry: Geometry, storage: Tensor) -> PageTables:
    views = {}
    for name, (lines, width) in table_shapes(geometry).items():
        views[str(name)], storage = storage[: lines * width].view(lines, width), storage[lines * width :]
    return PageTables(**views)


def page_stores(layout: Layout, pages: Tensor) -> dict[int, RowStore]:
    """The rows of each selection group in uint8 `pages` [pages, bytes]."""
    format, stores, first = layout.row_format, {}, 0
    for (group, layers), ratio in zip(layout.groups.items(), layout.group_ratios.values(), strict=True):
        rows = layout.page_tokens // ratio
        end = first + len(layers) * format.page_bytes(rows)
        stores[group] = RowStore(pages[:, first:end].unflatten(1, (len(layers), -1)), format, rows)
        first = end
    return stores
