import math

import pytest
import torch

from hisparse.kernels.backend import TORCH, TRITON
from hisparse.kernels.rows.batch import Segments
from hisparse.kernels.rows.resolve import HotState, PageTables, ResolveMode
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import BORROWED_BANKS
from hisparse.memory.pinned import HostMemory
from tests.support import ROW_FORMATS, ints

LINES = 6


def fresh_state(device, hot_rows, pages, groups=1):
    """Scattered tables, garbage in `slot_of`, and the first page of line 2 resident."""
    generator = torch.Generator().manual_seed(1)

    def scattered(width):
        return ints(torch.randperm(LINES * width, generator=generator).view(LINES, width), device)

    resident = ints(torch.full((LINES, pages), -1), device)
    resident[2, 0] = 5000
    borrowed = ints(torch.full((LINES, BORROWED_BANKS), -1), device)
    tables = PageTables(scattered(pages), resident, scattered(pages), scattered(-(-hot_rows // 64)), borrowed)
    shape = (LINES * pages, groups + 1, 64)
    garbage = torch.randint(-50, 5 * hot_rows, shape, generator=generator)
    garbage += torch.randint(-200, 200, shape, generator=generator) << 16
    hot = HotState(
        garbage.to(device, torch.int32)[:, :groups],
        ints(torch.full((groups, LINES, hot_rows), -1), device),
        torch.zeros((groups, LINES, hot_rows), dtype=torch.int32, device=device),
        ints(torch.full((groups, LINES), 65530), device),  # About to wrap round.
        torch.zeros((groups, LINES, 3), dtype=torch.int64, device=device),
    )
    return tables, hot


def lend(tables, states, line, lenders):
    """Makes `lenders` those of a line. A bank that is new to it is emptied."""
    new = [lender for lender in lenders if lender not in tables.borrowed[line].tolist()]
    tables.borrowed[line] = torch.tensor([*lenders, *[-1] * BORROWED_BANKS][:BORROWED_BANKS])
    for hot in states:
        hot.position_of[:, new] = -1


def fetches(out):
    pairs = torch.stack([out.host_slots, out.hot_slots], 3).flatten(0, 1)
    return [lines[:count].tolist() for lines, count in zip(pairs, out.counts.tolist(), strict=True)]


@pytest.mark.long_except("False-8-", "True-13-1", "False-13-3", "16-8", "True-512", "False-2048")
@pytest.mark.parametrize(
    ("k", "queries", "hot_rows", "groups"),
    [
        (8, 1, 8, 1),
        (13, 1, 29, 2),
        (13, 3, 41, 1),
        (16, 8, 130, 1),
        (512, 1, 1024, 1),
        (1100, 1, 2100, 2),
        (2048, 2, 6144, 1),
    ],
)
@pytest.mark.parametrize("decayed", [False, True])
def test_resolve_equals_its_twin_and_returns_the_right_rows(
    triton_device, k, queries, hot_rows, groups, decayed
):
    device, rows = triton_device, 3 * hot_rows + 70
    pages = rows // 64 + 2
    (tables, hot), (_, twin_hot) = (fresh_state(device, hot_rows, pages, groups) for _ in range(2))
    host, resident = tables.host.tolist(), tables.resident.tolist()
    memory = {(group, 5000 * 64 + row): host[2][0] * 64 + row for group in range(groups) for row in range(64)}
    # By step, the lenders of lines 2 and 0. The banks of lines 4 and 5 change hands.
    loans = {1: ([1, 4], [5]), 3: ([1], [5, 4]), 6: ([1, 3], []), 8: ([1, 3, 5], [4]), 13: ([], [4])}
    for step in range(15 if k < 100 else 5):
        for line, lenders in zip((2, 0), loans.get(step, ()), strict=False):
            lend(tables, (hot, twin_hot), line, lenders)
        counts = [queries, 1 + step % queries, 0]  # The last request is padding, as is the last token.
        lines, mode = [2, 0, 0], ResolveMode(4, queries, decayed, reading=step % 5 != 4)
        segments = Segments(
            *(ints(x, device) for x in (lines, [0, queries, sum(counts)], counts, [4 * rows - 9] * 2 + [0]))
        )
        selected = torch.stack([torch.randperm(rows + 3)[:k] - 1 for _ in range(sum(counts) + 1)])
        out = TRITON.resolve(ints(selected, device), segments, tables, hot, mode)
        twin = TORCH.resolve(ints(selected, device), segments, tables, twin_hot, mode)
        assert torch.equal(out.slots, twin.slots)
        assert fetches(out) == fetches(twin)
        for found, expected in zip(hot, twin_hot, strict=True):
            assert torch.equal(found, expected)

        for index, pairs in enumerate(fetches(out)):
            assert len({source for source, _ in pairs}) == len(pairs), "a shared miss was fetched twice"
            memory.update({(index * groups // len(out.counts), target): source for source, target in pairs})
        owners = [(line, query) for line, count in zip(lines, counts, strict=True) for query in range(count)]
        for group, slots in enumerate(out.slots.tolist()):
            assert set(slots[-1]) == {-1}
            for (line, query), wanted, found in zip(owners, selected.tolist(), slots, strict=False):
                visible = (4 * rows - 9 + query + 1) // 4
                expected = [
                    host[line][row // 64] * 64 + row % 64 if 0 <= row < visible else None for row in wanted
                ]
                assert [memory[group, slot] if slot >= 0 else None for slot in found] == expected
    assert resident == tables.resident.tolist()
    assert hot.counters[:, 0, 1:].all()


@pytest.mark.parametrize(("name", "layers", "k"), [("v4", 1, 40), ("v3.2", 3, 24), ("small-v4", 2, 1100)])
def test_a_fetch_that_follows_resolve_lands_the_hosts_bytes(triton_device, name, layers, k):
    device, format, pages = triton_device, ROW_FORMATS[name], 3 * k // 64 + 1
    tables, hot = fresh_state(device, 2 * k, pages)
    tables.resident.fill_(-1)
    memory = HostMemory(LINES * pages * 64 * layers * format.page_bytes(1), device)
    host = RowStore(memory.tensor.random_().view(-1, layers, format.page_bytes(1)), format, 1)
    target = RowStore.empty(format, tables.hot.numel() * 64, 64, device, layers)
    segments = Segments(*(ints(x, device) for x in ([2, 0], [0, 1], [1, 1], [3 * k] * 2)))
    for _ in range(3):
        rows = ints(torch.rand(2, 3 * k).topk(k).indices, device)
        slots, *fetch = TRITON.resolve(rows, segments, tables, hot, ResolveMode(1, 1, True, True))
        TRITON.copy_rows(host, target, *fetch, follows_resolve=True)
        on_host = tables.host[[2, 0]].gather(1, rows.long() // 64) * 64 + rows % 64
        assert torch.equal(target.read(slots[0]).cpu(), host.read(on_host))


def test_eviction_is_lru_with_hits_above_fetches(backend):
    device, kernels = backend
    tables, hot = fresh_state(device, 4, 2)
    segments = Segments(*(ints([x], device) for x in (0, 0, 1, 100)))

    def misses(*rows):
        selected = ints([[*rows, -1][:2]], device)
        return kernels.resolve(selected, segments, tables, hot, ResolveMode(1, 1, False, True)).counts.item()

    assert [misses(1, 2), misses(2, 3), misses(4), misses(5)] == [2, 1, 1, 1]
    assert sorted(hot.position_of[0, 0].tolist()) == [2, 3, 4, 5]
    assert misses(6) == 1  # Rows 2 and 3 were last read in the same step, in which 3 was fetched.
    assert sorted(hot.position_of[0, 0].tolist()) == [2, 4, 5, 6]
    assert hot.counters[0, 0].tolist() == [0, 1, 6]


def test_a_buffer_of_four_banks_holds_four_times_the_rows_and_keeps_the_rest_when_one_goes(backend):
    device, kernels = backend
    tables, hot = fresh_state(device, 4, 2)
    segments = Segments(*(ints([x], device) for x in (0, 0, 1, 100)))

    def misses():
        """Of a sweep over sixteen rows."""
        steps, mode = torch.arange(16).view(4, 1, 4), ResolveMode(1, 1, False, True)
        return sum(kernels.resolve(ints(s, device), segments, tables, hot, mode).counts.item() for s in steps)

    assert [misses(), misses()] == [16, 16]
    hot.position_of.fill_(-1)
    lend(tables, [hot], 0, [5, 1, 3])
    assert [misses(), misses(), misses()] == [16, 0, 0]
    gone, kept = hot.position_of[0, [3, 1]].tolist()
    lend(tables, [hot], 0, [5, 1])
    for rows, expected in ((kept, 0), (gone, 4)):
        found = kernels.resolve(ints([rows], device), segments, tables, hot, ResolveMode(1, 1, False, True))
        assert found.counts.item() == expected


def test_forgetting_frees_only_the_later_rows_of_the_named_lines_and_their_lenders(backend):
    device, kernels = backend
    tables, hot = fresh_state(device, 2100, 1, groups=2)
    lend(tables, [], 2, [5, 1])
    before = hot.position_of.random_(-1, 40).cpu().clone()
    used = hot.cut(slice(None), 2090).position_of
    kernels.forget(used, tables.borrowed, ints([2, 3], device), ints([83, 0], device), 4)
    for line, kept_rows in enumerate([40, 20, 20, 0, 40, 20]):
        own = before[:, line, :2090]
        own[own >= kept_rows] = -1
    assert torch.equal(hot.position_of.cpu(), before)


def test_a_row_often_selected_outlives_newer_ones_and_is_remembered_once_evicted(backend):
    device, kernels = backend
    tables, hot = fresh_state(device, 3, 2)
    hot.slot_of.fill_(0x7000 << 16)
    segments = Segments(*(ints([x], device) for x in (0, 0, 1, 100)))

    def hot_after(*steps):
        for rows in steps:
            kernels.resolve(
                ints([[*rows, -1, -1][:3]], device), segments, tables, hot, ResolveMode(1, 1, True, True)
            )
        return sorted(hot.position_of[0, 0].tolist())

    assert hot_after(*[[1]] * 10, [2], [3], [4], [5]) == [1, 4, 5]
    assert hot_after([6, 7, 8]) == [6, 7, 8]
    assert hot_after([1], [9], [10], [11]) == [1, 10, 11]
    assert hot_after(*([row] for row in range(20, 70))) == [67, 68, 69]


@pytest.mark.parametrize("clock", [4000, 0xFFFF - 40])
def test_doubling_a_count_is_worth_about_eight_steps_and_the_count_lasts_longer(backend, clock):
    device, kernels = backend
    tables, hot = fresh_state(device, 3, 2)
    hot.slot_of.fill_(0x7000 << 16), hot.clock.fill_(clock)
    segments, others = Segments(*(ints([x], device) for x in (0, 0, 1, 120))), iter(range(10, 120))

    def select(*rows):
        kernels.resolve(ints([rows], device), segments, tables, hot, ResolveMode(1, 1, True, True))

    def steps_that_row_1_stays():
        steps = 0
        while 1 in hot.position_of[0, 0]:
            select(next(others))
            steps += 1
        return steps

    for _ in range(16):
        select(1)
    count, stayed = sum(0.98**ago for ago in range(16)), steps_that_row_1_stays()
    assert stayed == pytest.approx(3 + 8.3 * math.log2(count), abs=3)
    select(1)
    count = count * 0.98 ** (stayed + 1) + 1
    assert steps_that_row_1_stays() == pytest.approx(3 + 8.3 * math.log2(count), abs=3)
