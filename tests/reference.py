"""Checks a whole cache against lists of tokens. Every row is a function of its token, layer and kind."""

import functools
from collections import Counter, defaultdict

import numpy as np
import torch

from hisparse.kernels.rows import codec
from hisparse.layout.layout import BORROWED_BANKS, PAGE_ROWS

ROW, KEY, WINDOW, STATE, KEY_STATE = range(5)
_PATTERNS = 65521


@functools.cache
def _patterns(width):
    """Small whole numbers, which are exact in every format."""
    return np.random.default_rng(0).integers(-15, 16, (_PATTERNS, width), dtype=np.int8)


def content(tokens, layer, kind, width):
    pattern = (np.asarray(tokens, dtype=np.int64) + 3001 * (5 * layer.index + kind)) % _PATTERNS
    return torch.from_numpy(_patterns(width)[pattern]).float()


def closing(tokens, ratio):
    """The token of each row."""
    return np.asarray(tokens[ratio - 1 :: ratio], dtype=np.int64)


def rings(cache, layer):
    caches = cache.layer(layer.index)
    if layer.compressor:
        yield STATE, layer.compressor, caches.compressor_state
    if layer.key_compressor:
        yield KEY_STATE, layer.key_compressor, caches.key_compressor_state


def assert_rows(store, slots, tokens, layer, kind, where):
    found = codec.gather(store, torch.as_tensor(slots, dtype=torch.int32))
    expected = content(tokens, layer, kind, store.format.elements)
    assert torch.equal(found, expected), f"a wrong row of layer {layer.index} in {where}"


def _paged(pages, tokens, page_rows=PAGE_ROWS):
    """Each row's slot, negative where its page is -1, above its token."""
    page, offset = np.divmod(np.arange(len(tokens)), page_rows)
    return np.stack([pages[page] * page_rows + offset, tokens])


def _tables(pools, line):
    widths = dict.fromkeys(("blocks", "resident", "host"), pools.geometry.table_pages)
    widths["hot"] = pools.geometry.hot_pages
    return {name: pools.tables.pages(name, line, 0, width) for name, width in widths.items()}


def _lenders(pools, line):
    return [lender for lender in pools.tables.pages("borrowed", line, 0, BORROWED_BANKS) if lender >= 0]


def check_rows(cache, lines, snapshots):
    """Every copy of every row, read in place, so that looking changes nothing.

    Both dictionaries give token lists: of the running requests by line, and of the snapshots.
    """
    pools, layout, places = cache.pools, cache.layout, defaultdict(list)
    for snapshot, tokens in snapshots.items():
        assert snapshot.tokens == len(tokens)
        places["host"].append(_paged(snapshot.rows, closing(tokens, layout.ratio)))
    for line, tokens in lines.items():
        tables, rows = _tables(pools, line), closing(tokens, layout.ratio)
        resident, host = _paged(tables["resident"], rows), _paged(tables["host"], rows)
        assert (np.maximum(resident[0], host[0]) >= 0).all(), "a row is in no tier"
        places["resident"].append(resident), places["host"].append(host)
        if (tables["hot"] >= 0).any():
            banks = [line, *_lenders(pools, line)]
            hot = np.stack([_tables(pools, bank)["hot"] for bank in banks])
            for group, positions in zip(
                layout.groups, pools.rows.hot.position_of[:, banks].numpy(), strict=True
            ):
                bank, place = used = np.nonzero(positions >= 0)
                assert len(set(positions[used])) == len(place), "a row has two hot slots"
                assert (positions < len(rows)).all(), "a hot slot holds a row that does not exist"
                slots = hot[bank, place // PAGE_ROWS] * PAGE_ROWS + place % PAGE_ROWS
                assert (slots >= 0).all(), "a bank has no pages"
                places["hot", group].append(np.stack([slots, rows[positions[used]]]))
        for layer in layout.layers:
            _check_open_groups(cache, layer, line, tokens)
            if store := pools.arena.block_store(layer):
                blocks = _paged(tables["blocks"], closing(tokens, layer.ratio), store.page_rows)
                assert (blocks[0] >= 0).all(), "a row has no block"
                places["blocks", layer.index].append(blocks)

    def check(store, found, layer, kind, where):
        if found:
            pairs = np.hstack(found)
            assert_rows(store, *pairs[:, pairs[0] >= 0], layer, kind, where)

    for layer in layout.layers:
        kind = KEY if layer.selects else ROW
        check(pools.arena.block_store(layer), places["blocks", layer.index], layer, kind, "a block")
        if layer.offloadable:
            group, place = layer.group, layout.groups[layer.group].index(layer.index)
            on_device = places["resident"] + places["hot", group]
            check(pools.rows.stores[group].layer(place), on_device, layer, ROW, "a resident or hot page")
            check(pools.host_rows.stores[group].layer(place), places["host"], layer, ROW, "a host page")


def _check_open_groups(cache, layer, line, tokens):
    for kind, compressor, state in rings(cache, layer):
        # The next row pools the last `span_tokens` tokens up to its group's end.
        first = max((len(tokens) // layer.ratio + 1) * layer.ratio - compressor.span_tokens, 0)
        found = state[line, torch.arange(first, len(tokens)) % state.shape[1]]
        assert torch.equal(found, content(tokens[first:], layer, kind, state.shape[2])), "a wrong open group"


def check_owners(cache, requests, snapshots):
    """Recounts the pools from their holders. Then it poisons what is free, which nothing may read."""
    pools, lines = cache.pools, [request.line for request in requests]
    lent = [lender for line in lines for lender in _lenders(pools, line)]
    assert len({*lines, *lent}) == len(lines) + len(lent), "a line has two owners"
    named = {"blocks": [], "resident": [], "host": [], "hot": []}
    for line in range(cache.settings.max_requests):
        assert line in lines or not _lenders(pools, line), "a free line still borrows"
        for name, pages in _tables(pools, line).items():
            in_use = line in lines or (name == "hot" and line in lent)
            assert in_use or (pages < 0).all(), f"a free line still names {name} pages"
            named[name] += pages[pages >= 0].tolist()
    pages, blocks = sorted(named["resident"] + named["hot"]), sorted(named["blocks"])
    first = pools.arena.pages.reserved
    assert pages == [*range(first, first + len(pages))], "a device page has two owners, or none"
    spill_area = pools.arena.spill_area.clock  # Its last tensor.
    end = spill_area.data_ptr() + spill_area.nbytes - pools.arena.pages.units.data_ptr()
    assert not named["hot"] or end <= first * pools.geometry.page_bytes, "pages lie in the spill area"
    last = len(pools.arena.blocks.units)
    assert blocks == [*range(last - len(blocks), last)], "a block has two owners, or none"

    holders = [request.host_pages for request in requests] + [snapshot.pages for snapshot in snapshots]
    counts = Counter(page for held in holders for page in held.tolist())
    references = [counts[page] for page in range(pools.host.pages)]
    assert pools.host.references.tolist() == references, "a host page's count is not its holders'"
    assert set(named["host"]) <= set(counts), "a table names a free host page"

    usage, geometry = cache.stats().pools, pools.geometry
    page_bytes, block_bytes = (first + len(pages)) * geometry.page_bytes, len(blocks) * geometry.block_bytes
    assert usage["gpu"].used == page_bytes + block_bytes
    assert max(usage["gpu"].reserved, usage["gpu"].used) <= usage["gpu"].capacity
    assert usage["host"].used == len(counts) * cache.layout.host_page_bytes
    assert usage["requests"].used == len(requests)

    pools.arena.pages.units.flatten()[page_bytes : usage["gpu"].capacity // 16 * 16 - block_bytes] = 255
    for store in pools.host_rows.stores.values():
        store.pages.unflatten(0, (-1, PAGE_ROWS)).numpy()[np.equal(references, 0)] = 255
