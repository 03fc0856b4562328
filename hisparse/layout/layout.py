"""The layout: all that the cache knows about a model."""

from collections.abc import Iterable

from msgspec import Struct, structs

from hisparse.errors import ConfigError
from hisparse.layout.formats import FLASHMLA_ALIGNMENT, RowFormat
from hisparse.units import ceil_div, round_up

PAGE_ROWS = 64


class CompressorLayout(Struct, frozen=True):
    """A compressor pools the last `span_tokens` tokens into a row, from `width` float32 numbers each."""

    span_tokens: int
    width: int


class LayerLayout(Struct, frozen=True):
    """The caches of one layer. `index` is its number in the whole model.

    `ratio` is the tokens per history row; 0 means no history. A layer in a selection `group` reads only
    the top-k of its rows, so they can be offloaded; any other reads them all. A group is named by the
    layer that selects for it, which is the one that holds indexer keys.
    """

    index: int
    ratio: int
    group: int | None = None
    compressor: CompressorLayout | None = None
    key_compressor: CompressorLayout | None = None

    @property
    def offloadable(self) -> bool:
        return self.group is not None

    @property
    def selects(self) -> bool:
        return self.group == self.index


class Layout(Struct, frozen=True):
    """A model's caches in one row format. Build one with `load_layout`.

    A request's history is cut every `page_tokens` tokens. Each cut has a *page*, with `PAGE_ROWS` rows
    of every offloadable layer, and a *block*, with what stays on the GPU: indexer keys and the rows of
    layers that read their whole history.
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
        """Tokens per offloadable row."""
        return self.page_tokens // PAGE_ROWS

    @property
    def groups(self) -> dict[int, tuple[int, ...]]:
        """The layers of each selection group, by the layer that selects."""
        groups: dict[int, tuple[int, ...]] = {}
        for layer in self.layers:
            if layer.group is not None:
                groups[layer.group] = (*groups.get(layer.group, ()), layer.index)
        return groups

    @property
    def offloadable_layers(self) -> int:
        return sum(layer.offloadable for layer in self.layers)

    @property
    def page_bytes(self) -> int:
        """One page on the GPU."""
        return self.offloadable_layers * self.row_format.page_bytes(PAGE_ROWS)

    @property
    def host_page_bytes(self) -> int:
        """One page in host memory, where a row's values and scales lie together."""
        return max(self.offloadable_layers, 1) * PAGE_ROWS * self.row_format.page_bytes(1)

    def block_part(self, layer: LayerLayout) -> tuple[RowFormat, int] | None:
        """The format and number of the rows that a layer keeps in each block."""
        if layer.selects:
            return self.key_format, PAGE_ROWS
        if layer.ratio and not layer.offloadable:
            return self.row_format, self.page_tokens // layer.ratio
        return None

    def block_offsets(self) -> tuple[dict[int, int], int]:
        """Where each layer's part starts in a block, and where the last one ends.

        Parts are packed without padding: FlashMLA constrains a page's stride, which is the block's size.
        """
        offsets, end = {}, 0
        for layer in self.layers:
            if part := self.block_part(layer):
                offsets[layer.index] = end
                end = round_up(end + part[1] * part[0].row_bytes, 16)
        return offsets, end

    def block_bytes(self) -> int:
        return round_up(max(self.block_offsets()[1], 1), FLASHMLA_ALIGNMENT)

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
        return structs.replace(self, layers=kept)
