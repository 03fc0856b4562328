"""A ledger and its rows inside an engine that owns the pool. tests/in_vllm runs them in a real one."""

import random

import pytest
import torch

from hisparse import LayoutError, RequestError, load_layout
from hisparse.kernels.backend import TORCH, TRITON, kernels_for
from hisparse.offload import launches
from hisparse.offload.lane import Lane
from hisparse.offload.stats import ReadCounts
from tests.offload.host_engine import HostEngine, read_slots
from tests.support import REAL_ROWS, small_layout, without_fetches

LAYOUT = small_layout(kv_format="fp8", **REAL_ROWS)
CPU = torch.device("cpu")


def traffic(rows):
    """The reads of decodes, and the rows that came from the host by each path."""
    rows.meter.publish(), rows.meter.wait()
    reads = rows.meter.reads()
    moved = rows.meter.link(reads, rows.meter.checks()).host_to_device_bytes
    return sum(reads.values(), ReadCounts()), {path: size // 584 for path, size in moved.items()}


def test_prefills_mixed_batches_and_a_reused_line_read_exact_rows(backend):
    engine = HostEngine(LAYOUT, *backend, tokens=1024, hot_rows=9)
    assert engine.is_exact({"a": 765, "b": 254, "c": 300}, 0)  # Six pages, through a buffer of four.
    assert engine.is_exact({"a": 1, "b": 1, "c": 215}, 2)
    for _ in range(3):
        assert engine.is_exact({"c": 1, "a": 1, "b": 1}, 3)
    engine.release("b")
    assert engine.is_exact({"a": 1, "d": 35}, 1)
    assert engine.is_exact({"d": 1}, 1)


def test_resident_decodes_beside_a_prompt_are_counted_but_fetch_nothing(backend):
    engine, fetches = HostEngine(LAYOUT, *backend, offload="auto", hot_rows=64), []
    assert engine.is_exact({"a": 600, "b": 30}, 0)
    engine.rows.kernels = without_fetches(engine.rows.kernels, when=lambda: fetches.append(1))
    assert engine.is_exact({"a": 1, "b": 20}, 1) and not fetches
    assert traffic(engine.rows)[0].resident == 2 * LAYOUT.top_k
    engine.take_all_blocks()
    assert engine.is_exact({"a": 1, "b": 20}, 1) and len(fetches) == 2


def test_the_row_of_a_rejected_draft_is_not_read_again(backend):
    engine = HostEngine(LAYOUT, *backend, queries=4)
    assert engine.is_exact({"a": 253, "b": 30}, 0)
    for rejected in (3, 2, 3, 0):
        assert engine.is_exact({"a": 4, "b": 2}, 2)
        engine.length["a"] -= rejected


@pytest.mark.parametrize("tokens", [1, 3])
def test_decodes_that_select_in_parts_read_exact_rows(backend, tokens):
    engine = HostEngine(LAYOUT, *backend, requests=5, queries=3)
    assert engine.is_exact({name: 150 + number for number, name in enumerate("abcde")}, 0)
    rows, lanes = engine.rows, [Lane(engine.device), Lane(engine.device)]
    new, places = engine.begin(dict.fromkeys("abcde", tokens), 5)
    selected = engine.select(places)[0]
    engine.compress(rows, 1, new[0])
    parts = zip((slice(0, 4), slice(4, 5)), lanes, strict=True)
    choose = selected.to(engine.device).__getitem__
    slots = rows.select_beside(rows.decodes(5, 5 * tokens), 1, parts, choose, lambda found, _: found)
    for lane in lanes:
        lane.join()
    assert torch.equal(read_slots(rows.layers[1].pages, slots).cpu(), engine.expected(0, places, selected))


def test_without_the_fetch_the_rows_differ():
    engine = HostEngine(LAYOUT, CPU, without_fetches(TORCH))
    assert engine.is_exact({"a": 300}, 0) and not engine.is_exact({"a": 1}, 1)


def test_rows_stay_on_the_gpu_until_memory_is_short_and_come_back_when_it_is_not(device):
    engine = HostEngine(LAYOUT, device, kernels_for(device), offload="auto", hot_rows=64)
    assert engine.is_exact({"a": 700}, 0) and engine.is_exact({"a": 1, "b": 1030}, 1)
    assert traffic(engine.rows) == (ReadCounts(resident=16), dict.fromkeys(traffic(engine.rows)[1], 0))
    taken = engine.take_all_blocks()
    assert len(taken) == 63 - 2 * 2  # Each keeps a hot page and a block of slot tables.
    assert engine.is_exact({"a": 1, "b": 1}, 2) and traffic(engine.rows)[0].misses > 24
    engine.blocks.give_back(taken)
    assert engine.is_exact({"a": 1, "b": 1}, 2) and engine.is_exact({"a": 1, "b": 1}, 2)
    before, moved = traffic(engine.rows)
    assert moved["pages"] == 2 * (3 + 5) * 64
    assert engine.is_exact({"a": 1, "b": 1}, 2) and traffic(engine.rows)[0] - before == ReadCounts(
        resident=32
    )
    engine.release("a"), engine.release("b")
    assert engine.blocks.free_blocks() == 63


def test_a_prompt_copies_only_the_selected_rows_that_the_gpu_lacks_and_each_once(device):
    engine = HostEngine(LAYOUT, device, kernels_for(device), offload="auto", hot_rows=64, blocks=6)
    assert engine.is_exact({"a": 1024}, 0) and engine.is_exact({"a": 512}, 0)
    assert engine.ledger.requests["a"].resident == 3  # Beside a hot page and the slot tables.
    before, seen = traffic(engine.rows)[1]["prefill"], []
    select = engine.select
    engine.select = lambda tokens: seen.append(select(tokens)) or seen[-1]
    assert engine.is_exact({"a": 40}, 0)
    wanted = sum(
        len({row for row in layer.flatten().tolist() if 3 * 64 <= row < 1536 // 4}) for layer in seen[0]
    )
    assert traffic(engine.rows)[1]["prefill"] - before == wanted > 100


def test_only_one_rank_writes_to_the_host_and_no_other_waits_for_it_within_a_step(device):
    engine = HostEngine(LAYOUT, device, kernels_for(device), ranks=2)
    assert engine.is_exact({"a": 300}, 0) and engine.is_exact({"a": 300}, 0)
    assert all(engine.is_exact({"a": 1}, 1) for _ in range(5))
    new, _ = engine.begin({"a": 100}, 0)
    traffic(engine.rows)
    before = engine.host.memory.tensor.clone()
    for rank in (1, 0):
        engine.compress(engine.ranks[rank], 1, new[0])
        traffic(engine.rows)  # Waits for the device.
        assert torch.equal(engine.host.memory.tensor, before) == bool(rank)


@pytest.mark.long_except("[1]")
@pytest.mark.parametrize("seed", range(4))
def test_random_lives_under_pressure_read_exact_rows_and_leak_nothing(seed):
    rng, queries = random.Random(seed), 1 + seed % 2 * 2
    options = {"requests": 6, "blocks": 18, "ranks": 2, "offload": "auto", "hot_rows": 64}
    engine = HostEngine(LAYOUT, CPU, TORCH, queries=queries, **options)
    ledger, taken, kept, lent = engine.ledger, [], None, 0
    for number in range(60):
        if rng.random() < 0.3:
            engine.blocks.give_back(taken)
            taken = engine.take_all_blocks() if rng.random() < 0.6 else []
            engine.blocks.give_back([taken.pop() for _ in range(min(rng.randrange(5), len(taken)))])
        for name in [name for name, length in engine.length.items() if length > 1600 or rng.random() < 0.05]:
            if kept is None and 256 < engine.length[name] < 1500:
                kept = engine.finish(name)
            else:
                engine.release(name)
        counts = {name: rng.choice([1, queries, queries, 40, 300]) for name in engine.length}
        if (
            len(counts) < 4
            and engine.blocks.free_blocks() + ledger.spillable_bytes // engine.block_bytes >= 2
        ):
            if kept:
                engine.resume(number, *kept), ledger.host.free(kept[0])
                kept = None
            elif parents := [name for name, length in engine.length.items() if length > 520]:
                engine.branch(number, parents[0], 2)
            counts[number] = rng.randint(1, 400)
        counts = dict(sorted(counts.items(), key=lambda item: item[1]))
        decodes = sum(count <= queries for count in counts.values())
        assert not counts or engine.is_exact(counts, decodes)
        for name in list(counts)[:decodes]:
            engine.length[name] -= rng.randrange(counts[name])
        lent += ledger.residency.banks.lent
    assert ledger.residency.spilled_pages > 10 and ledger.residency.promoted_pages > 5 and lent > 10
    for name in list(engine.length):
        engine.release(name)
    if kept:
        ledger.host.free(kept[0])
    assert engine.blocks.free_blocks() + len(taken) == 17 and ledger.host.free_pages == ledger.host.pages


def test_a_request_too_short_for_a_hot_buffer_takes_only_its_pages(backend):
    engine = HostEngine(LAYOUT, *backend, offload="auto", hot_rows=128, blocks=9)
    assert engine.is_exact({"a": 500, "b": 200}, 0) and engine.is_exact({"a": 1, "b": 1}, 2)
    assert engine.blocks.free_blocks() == 8 - 2 - 1
    assert engine.is_exact({"a": 400}, 0) and engine.blocks.free_blocks() == 8 - 4 - 1 - 1
    taken = engine.take_all_blocks()
    assert all(engine.is_exact({"a": 1, "b": 1}, 2) for _ in range(3)) and traffic(engine.rows)[0].misses
    engine.release("a"), engine.release("b")
    assert engine.blocks.free_blocks() + len(taken) == 8


def test_warm_ups_between_steps_touch_nothing(backend):
    engine = HostEngine(LAYOUT, *backend, hot_rows=9)
    rows, host = engine.rows, engine.host.memory.tensor
    assert engine.is_exact({"a": 303}, 0) and engine.is_exact({"a": 1}, 1)
    counted = traffic(rows)
    before = rows.pool.clone(), host.clone()
    rows.outbox.pages.fill_(7)
    rows.warm()
    rows.write(1, 4)
    slots = rows.select(rows.decodes(4, 4), 1, torch.zeros((4, 8), dtype=torch.int32, device=engine.device))
    assert (
        (slots == -1).all() and traffic(rows) == counted and all(map(torch.equal, before, (rows.pool, host)))
    )
    for count in (2, 0):
        with pytest.raises(RequestError, match="needs a token in a step, and a decode may have at most 1"):
            engine.begin({"a": count}, 1)


def test_a_pool_whose_blocks_cannot_hold_a_page_is_refused():
    with pytest.raises(LayoutError, match="a block of 576 bytes cannot hold a page: it needs 74,880"):
        HostEngine(LAYOUT, CPU, TORCH).rows.bind_pool(torch.zeros((4, 576), dtype=torch.uint8))


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 3])
def test_a_captured_decode_returns_exact_rows(queries):
    """V4-Flash's 21 layers and top-k. As in vLLM, the graph is captured before any request comes."""
    device, requests, layout = torch.device("cuda", 0), 4, load_layout("deepseek-v4-flash")
    engine = HostEngine(layout, device, TRITON, 18432, requests, queries, blocks=5_000, offload="auto")
    rows, width = engine.rows, requests * queries
    assert rows.pool.nbytes > 2**32
    new = torch.zeros((21, width, 584), dtype=torch.uint8, device=device)
    chosen = torch.zeros((21, width, 512), dtype=torch.int32, device=device)

    def decode():
        found = []
        for place, layer in enumerate(engine.layers):
            engine.compress(rows, layer, new[place])
            slots = rows.select(rows.decodes(requests, width), layer, chosen[place])
            found.append(read_slots(rows.layers[layer].pages, slots))
        return found

    decode()
    with launches.no_collections(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = decode()
    for name, count in {"a": 18_000, "b": 9_001, "c": 250}.items():
        engine.prefill(name, count)
    lent = []
    for step in range(40):
        if step == 5:
            taken = engine.take_all_blocks()
            engine.blocks.give_back(taken[:6])
        if step == 12:  # Room for a bank.
            engine.blocks.give_back(taken[6:38])
        if step == 18:
            taken[6:38] = engine.take_all_blocks()
        if step == 20:
            engine.release("b"), engine.prefill("d", 7_000)
        if step == 34:
            engine.blocks.give_back(taken[6:])
        names = [*engine.length][:: 1 if step % 2 else -1][: 2 if step % 5 == 0 else 3]
        engine.ledger.residency.steps_since_spill = -1 if step < 34 else 1
        own, tokens = engine.begin(dict.fromkeys(names, queries), len(names))
        selected = engine.select(tokens)
        new[:, : len(tokens)], chosen[:, : len(tokens)] = own, selected
        graph.replay()
        rows.end()
        for place, read in enumerate(found):
            assert torch.equal(read[: len(tokens)].cpu(), engine.expected(place, tokens, selected[place]))
            assert not read[len(tokens) :].any()
        engine.length["a"] -= step % queries
        lent.append(engine.ledger.residency.banks.lent)
    assert lent[11] == lent[18] == 0 and lent[17] > 0
    reads = traffic(rows)[0]
    assert min(reads.resident, reads.hits, reads.misses) > 50_000


@pytest.mark.gpu
def test_a_decode_of_a_known_shape_is_prepared_by_a_graph_and_old_shapes_are_dropped(monkeypatch):
    monkeypatch.setattr(launches, "_MOST_GRAPHS", 2)
    engine, launched = HostEngine(LAYOUT, torch.device("cuda", 0), TRITON, hot_rows=9), []
    assert engine.is_exact({"a": 301, "b": 254, "c": 99}, 0)
    engine.rows.kernels = TRITON.rows._replace(
        describe=lambda *given: launched.append(1) or TRITON.rows.describe(*given)
    )
    replayed = []
    for names in ("a", "b", "ab", "ca", "c", "abc", "bc", "cba", "b", "a"):
        launched.clear()
        assert engine.is_exact(dict.fromkeys(names, 1), len(names))
        replayed += [names] * (not launched)
    assert replayed == ["b", "ca", "c", "bc", "cba", "a"]
