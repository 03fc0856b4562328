"""The vLLM connector's hook, without vLLM. tests/in_vllm runs it in the real engine."""

import os
from contextlib import closing

import pytest
import torch

from hisparse import CapacityError, ConfigError, RequestError, load_layout
from hisparse.kernels.backend import TRITON, kernels_for
from hisparse_vllm.plan import Plan
from hisparse_vllm.settings import Settings, StagedTransfers
from hisparse_vllm.tally import Tally
from hisparse_vllm.transfers import Cargo, Transfers
from tests.support import REAL_ROWS, small_layout
from tests.vllm_driver import WITHOUT_FETCH, Driver, eventually, read

LAYOUT = small_layout(kv_format="fp8", **REAL_ROWS)


def view(store):
    return store.flashmla_view().squeeze(2)


def is_exact(driver, counts, decodes):
    """Runs a step as the attention layers do, and says whether every token read the rows that it selected."""
    hook, device = driver.hook, driver.device
    new, tokens = driver.begin(counts, decodes)
    starts, owners, exact = driver.batch.query_start_loc.tolist(), driver.batch.request_of_token, True
    for layer, selected in enumerate(driver.select(tokens)):
        driver.compress(new[layer].to(device))
        hook.write(layer, len(tokens))
        found, rows = [], selected.to(device)
        if decodes:
            slots, table = hook.decode(layer, rows[: starts[decodes]], decodes)
            found.append(read(view(hook.pages), table, owners[: starts[decodes]], slots))
        for run, table in hook.stage(layer, slice(decodes, len(counts)), driver.plan.geometry.table_pages):
            part = slice(starts[run.start], starts[run.stop])
            found.append(read(view(hook.staging), table, owners[part], rows[part]))
        exact &= torch.equal(torch.cat(found).cpu(), driver.expected(layer, tokens, selected))
    hook.end()
    return exact


def test_prefills_mixed_batches_and_a_reused_line_read_exact_rows(backend):
    driver = Driver(LAYOUT, *backend, tokens=1024, hot_rows=9)
    assert is_exact(driver, {"a": 765, "b": 254, "c": 300}, 0)  # Six pages, through a buffer of four.
    assert is_exact(driver, {"a": 1, "b": 1, "c": 215}, 2)
    for _ in range(3):
        assert is_exact(driver, {"c": 1, "a": 1, "b": 1}, 3)
    driver.release("b")
    assert is_exact(driver, {"a": 1, "d": 35}, 1)
    assert is_exact(driver, {"d": 1}, 1)


def test_a_hot_buffer_grows_with_a_short_request(backend):
    driver = Driver(small_layout(kv_format="fp8", **REAL_ROWS, index_topk=96), *backend, hot_rows=1024)
    assert is_exact(driver, {"a": 250}, 0) and len(driver.held["a"].extra_blocks) == 1
    assert all(is_exact(driver, {"a": 1}, 1) for _ in range(10))


def test_the_row_of_a_rejected_draft_is_not_read_again(backend):
    driver = Driver(LAYOUT, *backend, queries=4)
    assert is_exact(driver, {"a": 253, "b": 30}, 0)
    for rejected in (3, 2, 3, 0):
        assert is_exact(driver, {"a": 4, "b": 2}, 2)
        driver.length["a"] -= rejected


def test_without_the_fetch_the_rows_differ():
    driver = Driver(LAYOUT, torch.device("cpu"), WITHOUT_FETCH)
    assert is_exact(driver, {"a": 300}, 0) and not is_exact(driver, {"a": 1}, 1)


def test_a_warm_up_between_steps_touches_nothing(backend):
    driver = Driver(LAYOUT, *backend)
    hook = driver.hook
    assert is_exact(driver, {"a": 303}, 0) and is_exact(driver, {"a": 1}, 1)
    before = hook.pool.clone(), hook.host.clone()
    hook.outbox.pages.fill_(7)
    hook.write(0, 4)
    slots, _ = hook.decode(0, torch.zeros((4, 8), dtype=torch.int32, device=driver.device), 4)
    assert (slots == -1).all() and all(map(torch.equal, before, (hook.pool, hook.host)))
    with pytest.raises(RequestError, match="more than 1 tokens"):
        driver.begin({"a": 2}, 1)
    with pytest.raises(RequestError, match="without a token"):
        driver.begin({"a": 0}, 1)


def test_a_rank_reads_what_another_wrote_to_their_shared_pool(device):
    with os.fdopen(os.memfd_create("pool"), "wb") as file:
        file.truncate(1 << 24)
        first, second = (Driver(LAYOUT, device, kernels_for(device), file=file.fileno()) for _ in range(2))
    assert is_exact(first, {"a": 300}, 0)
    second.begin({"a": 300}, 0)  # It is given the same pages, but writes nothing.
    second.rows = first.rows
    assert is_exact(second, {"a": 1}, 1)


def test_the_tally_reports_each_read_once(device):
    driver = Driver(LAYOUT, device, kernels_for(device), hot_rows=64)
    tally, reports = Tally(driver.hook, None, rank=0), []
    for count in (32, 1, 1, 1):  # A decode selects all 8 rows: they miss once, and then hit.
        assert is_exact(driver, {"a": count}, decodes=int(count == 1))
        reports.append(tally.increases(wait=False))
    reports.append(tally.increases(wait=True))

    def total(name, label):
        return sum(report.get(f"hisparse_{name}_total", {}).get(label, 0) for report in reports)

    assert (total("cache_hits", "3"), total("cache_misses", "3")) == (16, 8)
    assert total("host_to_device_bytes", "decode") == 2 * 8 * 584
    assert total("host_to_device_bytes", "prefill") == 2 * 64 * 584
    assert not tally.increases(wait=True) and not Tally(driver.hook, None, rank=1).increases(wait=True)


def test_two_ranks_carry_their_blocks_and_between_them_every_host_row(device):
    sender, receiver = (Driver(LAYOUT, device, kernels_for(device)).hook for _ in range(2))
    sender.host.random_(256)
    offered = Cargo(b"prompt", [[5, 9, 2], [7]], [3, 1, 8], [0, 0])
    wanted = Cargo(b"prompt", [[11, 4], [30]], [0, 6], [1, 0])  # It holds the first page already.
    pool, host = receiver.pool.clone(), receiver.host.clone()
    pool[[11, 4, 30]], host[:, [0, 6]] = sender.pool[[9, 2, 7]], sender.host[:, [1, 8]]
    settings = StagedTransfers(chunk_bytes=1 << 16)
    for rank in range(2):
        with (
            closing(Transfers(sender, settings, {}, True, rank, 2)) as out,
            closing(Transfers(receiver, settings, {}, False, rank, 2)) as into,
        ):
            into.pull("a", [out.offer(7, offered)] * 2, wanted)
            assert eventually(lambda: into.ended_pulls(set())) == {"a": True}
            assert eventually(out.ended_offers) == [7]
        assert torch.equal(receiver.pool, pool) and torch.equal(receiver.host, host) == (rank == 1)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 3])
def test_a_captured_decode_returns_exact_rows(queries):
    """V4-Flash's 21 layers and top-k. As in vLLM, the graph is captured before any request comes."""
    device, requests = torch.device("cuda", 0), 4
    driver = Driver(load_layout("deepseek-v4-flash"), device, TRITON, 16384, requests, queries, blocks=20_000)
    hook, width = driver.hook, requests * queries
    assert hook.pool.nbytes > 2**32
    new = torch.zeros((21, width, 584), dtype=torch.uint8, device=device)
    rows = torch.zeros((21, width, 512), dtype=torch.int32, device=device)
    owners = torch.arange(width, device=device) // queries

    def decode():
        found = []
        for layer in driver.layers:
            driver.compress(new[layer])
            hook.write(layer, width)
            slots, table = hook.decode(layer, rows[layer], requests)
            found.append(read(view(hook.pages), table, owners, slots))
        return found

    def prefill(name, count):
        for layer, own in enumerate(driver.begin({name: count}, 0)[0].to(device)):
            driver.compress(own)
            hook.write(layer, count)
        hook.end()

    decode()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = decode()
    for name, count in {"a": 12_280, "b": 9_001, "c": 250}.items():
        prefill(name, count)
    for step in range(40):
        if step == 20:
            driver.release("b"), prefill("d", 7_000)
        names = [*driver.length][:: 1 if step % 2 else -1][: 2 if step % 5 == 0 else 3]
        own, tokens = driver.begin(dict.fromkeys(names, queries), len(names))
        selected = driver.select(tokens)
        new[:, : len(tokens)], rows[:, : len(tokens)] = own, selected
        graph.replay()
        hook.end()
        for layer in driver.layers:
            assert torch.equal(
                found[layer][: len(tokens)].cpu(), driver.expected(layer, tokens, selected[layer])
            )
            assert not found[layer][len(tokens) :].any()
        driver.length["a"] -= step % queries
    _, hits, misses = hook.counters.sum((0, 1)).tolist()
    print(f"{hits + misses:,} rows read, {misses:,} fetched")
    assert hits > 100_000 and misses > 100_000


def test_the_secret_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("HISPARSE_PEER_SECRET", "from the environment")
    assert Settings.parse({"host_pool_gib": 1}).transfer.secret == "from the environment"
    assert Settings.parse({"host_pool_gib": 1, "transfer": {"secret": "given"}}).transfer.secret == "given"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "missing required field `host_pool_gib`"),
        ({"host_pool_gib": 8, "hot_row": 1024}, "unknown field `hot_row`"),
        ({"host_pool_gib": "8"}, "Expected `float`, got `str` - at `host_pool_gib`"),
        ({"host_pool_gib": float("nan")}, "host_pool_gib"),
        ({"host_pool_gib": 8, "policy": "fifo"}, "policy"),
        ({"host_pool_gib": 8, "hot_rows": 100}, "100 hot rows are too few"),
        ({"host_pool_gib": 8, "transfer": {"prot": 1}}, "unknown field `prot`"),
        ({"host_pool_gib": 8, "transfer": {"host": "192.0.2.1"}}, "shared secret"),
        ({"host_pool_gib": 0.5}, "one request of 262,144 tokens needs 777.8 MiB"),
    ],
)
def test_a_bad_setting_is_refused_by_name(values, cause):
    with pytest.raises((ConfigError, CapacityError), match=cause):
        Plan.of(load_layout("deepseek-v4-flash"), Settings.parse(values), 8, 262_144, 2048, 1)
