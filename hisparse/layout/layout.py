"""The layout: all that the cache knows about a model."""

from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct, structs

from hisparse.errors import ConfigError
from hisparse.layout.formats import FLASHMLA_ALIGNMENT, RowFormat, v41_fp4, v41_fp8
from hisparse.units import ceil_div, round_up

PAGE_ROWS = 64
BORROWED_BANKS = 3  # The most that a hot buffer has beside its own.
HOT_SLOT_BITS = 16  # Of a slot's number among all the banks of a hot buffer.
FOLD_TOKENS = 8


class CompressorLayout(Struct, frozen=True):
    """A compressor pools the last `span_tokens` tokens into a row, from `width` float32 numbers each."""

    span_tokens: int
    width: int

    def period(self, ratio: int) -> int:
        """The tokens from one pooling to the next."""
        return ratio


class FoldingCompressor(CompressorLayout, frozen=True):
    """It pools every `FOLD_TOKENS` tokens, with the result for their group's earlier ones: its span."""

    def period(self, ratio: int) -> int:
        return FOLD_TOKENS


class LayerLayout(Struct, frozen=True):
    """The caches of one layer. `index` is its number in the whole model.

    `ratio` is the tokens per history row; 0 means no history. A layer in a selection `group` reads only
    the top-k of its rows, so they can be offloaded; any other reads them all. A group is named by the
    layer that selects for it, whose `store` holds the indexer keys.
    """

    index: int
    ratio: int
    group: int | None = None
    compressor: CompressorLayout | None = None
    key_compressor: CompressorLayout | None = None

    @property
    def store(self) -> int:
        """The layer whose history this one reads."""
        return self.index

    @property
    def offloadable(self) -> bool:
        return self.group is not None

    @property
    def selects(self) -> bool:
        return self.group == self.index


class BorrowingLayer(LayerLayout, frozen=True, kw_only=True):
    """A layer of V4.1 with only a window of its own. It reads the rows and keys of layer `source`."""

    source: int

    @property
    def store(self) -> int:
        return self.source

    @property
    def offloadable(self) -> bool:
        return False


class Layout(Struct, frozen=True):
    """A model's caches in one row format. Build one with `load_layout`.

    A request's history is cut every `page_tokens` tokens. Each cut has a *page*, with the rows of every
    offloadable layer, and a *block*, with what stays on the GPU: indexer keys and the rows of layers that
    read their whole history. A page has `PAGE_ROWS` rows of a layer, but half as many at V4.1's ratio 2.
    """

    name: str
    layers: tuple[LayerLayout, ...]
    row_format: RowFormat
    key_format: RowFormat
    top_k: int
    page_tokens: int
    window_tokens: int
    max_tokens: int

    @property
    def ratio(self) -> int:
        """Tokens per offloadable row. Where layers differ, the fewest."""
        return self.page_tokens // PAGE_ROWS

    @property
    def groups(self) -> dict[int, tuple[int, ...]]:
        """The layers whose rows are fetched together into one hot buffer, by the first of them."""
        groups: dict[int, tuple[int, ...]] = {}
        for layer in self.layers:
            if layer.group is not None and layer.offloadable:
                groups[layer.group] = (*groups.get(layer.group, ()), layer.index)
        return groups

    @property
    def selections(self) -> dict[int, int]:
        """The group that each selecting layer fetches for. Only in V4.1 is that ever an earlier one."""
        return {layer.index: layer.store for layer in self.layers if layer.selects}

    @property
    def group_ratios(self) -> dict[int, int]:
        return {layer.index: layer.ratio for layer in self.layers if layer.selects and layer.offloadable}

    @property
    def ratio_runs(self) -> list[tuple[int, slice]]:
        """Each ratio, with the places of adjacent groups that have it. Only V4.1 has more than one run."""
        runs, end = [], 0
        for ratio, groups in groupby(self.group_ratios.values()):
            runs.append((ratio, slice(end, end := end + len([*groups]))))
        return runs

    @property
    def offloadable_layers(self) -> int:
        return sum(layer.offloadable for layer in self.layers)

    @property
    def selected_layers(self) -> int:
        """The top-k sets of rows that a token reads. In V4.1 they outnumber the offloadable layers."""
        groups = self.groups
        return sum(len(groups[group]) for group in self.selections.values())

    @property
    def rows_per_page(self) -> int:
        """Over all offloadable layers."""
        return sum(self._page_rows())

    @property
    def window_format(self) -> RowFormat:
        elements = self.row_format.elements
        return v41_fp8(elements) if self.row_format == v41_fp4(elements) else self.row_format

    @property
    def page_bytes(self) -> int:
        """One page on the GPU."""
        return sum(map(self.row_format.page_bytes, self._page_rows()))

    @property
    def host_page_bytes(self) -> int:
        """One page in host memory, where a row's values and scales lie together."""
        return (self.rows_per_page or PAGE_ROWS) * self.row_format.page_bytes(1)

    def block_part(self, layer: LayerLayout) -> tuple[RowFormat, int] | None:
        """The format and number of the rows that a layer keeps in each block."""
        if layer.selects and layer.offloadable:
            return self.key_format, self.page_tokens // layer.ratio
        if layer.ratio and layer.group is None:
            return self.row_format, self.page_tokens // layer.ratio
        return None

    def block_offsets(self) -> tuple[dict[int, int], int]:
        """Where each layer's part starts in a block, and where the last one ends.

        Rows are packed without padding: FlashMLA constrains a page's stride, which is the block's size.
        """
        offsets, end = {}, 0
        for layer in self.layers:
            if part := self.block_part(layer):
                offsets[layer.index] = end
                format, rows = part
                end += format.page_bytes(rows) if layer.selects else round_up(rows * format.row_bytes, 16)
        return offsets, end

    def block_bytes(self) -> int:
        alignment = self.key_format.page_alignment if self.key_format.is_opaque else FLASHMLA_ALIGNMENT
        return round_up(max(self.block_offsets()[1], 1), alignment)

    def pages(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_tokens)

    def only(self, layers: Iterable[int]) -> "Layout":
        """The layout of some layers, as one pipeline stage owns them. They keep their numbers."""
        wanted = set(layers)
        kept = tuple(layer for layer in self.layers if layer.index in wanted)
        if missing := wanted - {layer.index for layer in kept}:
            raise ConfigError(f"{self.name} has no layer {min(missing)}")
        if not kept:
            raise ConfigError("a layout needs at least one layer")
        for layer in kept:
            if layer.group is not None and layer.group not in wanted:
                raise ConfigError(f"layer {layer.index} needs layer {layer.group}, which selects for it")
            if layer.store not in wanted:
                raise ConfigError(f"layer {layer.index} needs layer {layer.store}, which holds its rows")
        return structs.replace(self, layers=kept)

    def check_uniform(self, purpose: str) -> None:
        """For what takes every selection to have rows of its own, all of one ratio and with known values."""
        shared = any(layer.store != layer.index for layer in self.layers)
        opaque = self.row_format.is_opaque or self.key_format.is_opaque
        if shared or opaque or set(self.group_ratios.values()) - {self.ratio}:
            raise ConfigError(
                f"{purpose} does not support {self.name}: it has DeepSeek-V4.1's shared rows, "
                "mixed ratios or FP4 formats"
            )

    def _page_rows(self) -> list[int]:
        return [self.page_tokens // layer.ratio for layer in self.layers if layer.offloadable]
