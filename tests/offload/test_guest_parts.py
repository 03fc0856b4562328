"""A guest's metrics, transfers and settings. tests/in_vllm runs them in a real engine."""

from contextlib import ExitStack, closing
from functools import partial

import pytest
import torch

from hisparse import CapacityError, ConfigError, load_layout
from hisparse.kernels.backend import kernels_for
from hisparse.kernels.bytes import checksum
from hisparse.metrics.tally import Tally
from hisparse.offload.guest import transfers
from hisparse.offload.guest.handoff import Offers, Tickets
from hisparse.offload.guest.misses import Misses
from hisparse.offload.guest.orders import Cargo, Member, Orders, Report
from hisparse.offload.guest.passes import Passes
from hisparse.offload.guest.plan import Plan
from hisparse.offload.guest.ranks import Rank, Ranks
from hisparse.offload.guest.rows import Lengths
from hisparse.offload.guest.transfers import Transfers
from hisparse_vllm.settings import Settings, StagedTransfers
from tests.offload.host_engine import HostEngine
from tests.support import REAL_ROWS, SMALL_GLM, ints, small_layout, wait_until

LAYOUT = small_layout(kv_format="fp8", **REAL_ROWS)


def test_the_tally_reports_each_read_once(device):
    engine = HostEngine(LAYOUT, device, kernels_for(device), hot_rows=64, verify_rows=1)
    tally, reports = Tally(engine.rows.meter, None, rank=0), []
    for count in (32, 1, 1, 1):  # A decode selects all 8 rows: they miss once, and then hit.
        assert engine.is_exact({"a": count}, decodes=int(count == 1))
        reports.append(tally.increases(wait=False))
    reports.append(tally.increases(wait=True))

    def total(name, label):
        return sum(report.get(f"hisparse_{name}_total", {}).get(label, 0) for report in reports)

    assert (total("cache_hits", "3"), total("cache_misses", "3")) == (16, 8)
    assert total("host_to_device_bytes", "decode") == 2 * 8 * 584
    assert (total("verified_rows", ""), total("wrong_rows", "")) == (2 * 3 * 8, 0)
    assert not tally.increases(wait=True)
    second_rank = Tally(engine.rows.meter, None, rank=1).increases(wait=True)
    assert second_rank.keys() == {"hisparse_verified_rows_total", "hisparse_wrong_rows_total"}


def test_the_self_check_leaves_out_what_a_dummy_pass_selects(backend):
    device, kernels = backend
    engine = HostEngine(LAYOUT, device, kernels, hot_rows=64, verify_rows=1)
    assert engine.is_exact({"a": 32}, decodes=0) and engine.is_exact({"a": 1}, decodes=1)
    engine.rows.select(engine.rows.decodes(1, 1), 1, torch.arange(8, dtype=torch.int32, device=device)[None])
    engine.rows.meter.publish(), engine.rows.meter.wait()
    assert (engine.rows.meter.checks().checked, engine.rows.meter.checks().wrong) == (2 * 8, 0)


def test_a_line_that_is_used_again_gives_each_request_its_own_misses(device):
    engine = HostEngine(LAYOUT, device, kernels_for(device), hot_rows=64, requests=1)
    misses = Misses(engine.rows.hot.counters)
    for name, tokens in (("a", 32), ("b", 12)):
        for count in (tokens, 1, 1):
            assert engine.is_exact({name: count}, decodes=int(count == 1))
            misses.after_step({name: Member(0, count, engine.length[name])})
        engine.release(name)
    assert misses.take(["b"]) == {"a": 2 * 8, "b": 2 * 3} and not misses.take([])


class Servers:
    """The ranks of a prefill and a decode server, whose schedulers' orders reach them at once."""

    OFFERED = Cargo(b"prompt", [[5, 9, 2], [7]], [3, 1, 8], [0, 0])
    WANTED = Cargo(b"prompt", [[11, 4], [30]], [0, 6], [1, 0])  # It holds the first page already.

    def __init__(self, stack, device, senders, readers, receivers, sharers=1, **settings):
        self.settings = StagedTransfers(chunk_bytes=1 << 16, **settings)
        self.source, *self.targets = (
            HostEngine(LAYOUT, device, kernels_for(device)).rows for _ in range(1 + receivers)
        )
        host_pages(self.source).random_(256)

        def end(rows, rank):
            rows.parts = 4
            return stack.enter_context(closing(Transfers(rows, self.settings, {}, rank, readers)))

        self.out = [end(self.source, Rank(Ranks(1, senders), 0, index)) for index in range(senders)]
        self.into = [
            end(rows, Rank(Ranks(1, receivers), 0, index, sharers)) for index, rows in enumerate(self.targets)
        ]
        self.offers, self.tickets = Offers(Ranks(1, readers)), Tickets(Ranks(1, receivers), self.settings)
        self.released = []

    def prefill(self):
        orders = Orders(None, {})
        self.offers.make("a", self.OFFERED, lambda: self.released.append("a"), orders)
        for rank in self.out:
            self.offers.hear(Report(rank.offer(orders.offers), []))
        return self.offers.finish("a", completed=True)

    def decode_step(self):
        orders = Orders(None, {"running": Member(0, 1, 1)})
        self.tickets.add_pulls(orders)
        for rank in self.into:
            rank.start(orders)

    def import_prompt(self):
        self.tickets.use("a", self.WANTED)
        self.decode_step()
        return [wait_until(lambda rank=rank: rank.ended_pulls(set()))["a"] for rank in self.into]

    def is_released(self):
        for rank in self.out:
            self.offers.hear(Report([], rank.ended_offers()))
        return self.released == ["a"]


def host_pages(rows):
    return rows.host.memory.tensor.view(2, rows.host.pages, -1)


@pytest.fixture
def servers(device):
    with ExitStack() as stack:
        yield partial(Servers, stack, device)


@pytest.mark.parametrize(
    ("senders", "readers", "receivers", "sharers"), [(2, 2, 2, 2), (2, 2, 1, 1), (1, 2, 2, 2), (2, 2, 2, 1)]
)
def test_each_rank_gets_the_blocks_and_each_node_every_host_row(
    servers, senders, readers, receivers, sharers
):
    both = servers(senders, readers, receivers, sharers)
    expected = []
    for index, rows in enumerate(both.targets):
        pool, host, layers = (
            rows.pool.clone(),
            host_pages(rows).clone(),
            slice(index % sharers, None, sharers),
        )
        pool.view(4 * 64, -1)[[11, 4]] = both.source.pool.view(4 * 64, -1)[[9, 2]]  # Quarters of blocks.
        pool[30], host[layers, [0, 6]] = both.source.pool[7], host_pages(both.source)[layers, [1, 8]]
        expected.append((pool, host))
    both.tickets.accept("a", both.prefill())
    assert both.import_prompt() == [True] * receivers
    for rows, (pool, host) in zip(both.targets, expected, strict=True):
        assert torch.equal(rows.pool, pool) and torch.equal(host_pages(rows), host)
    wait_until(both.is_released)
    assert not any(any(rank.stats()["sent"].failures.values()) for rank in both.out)


def test_the_table_of_slots_covers_a_pool_that_is_bound_after_a_smaller_one(device):
    rows = HostEngine(small_layout(SMALL_GLM, "fp8"), device, kernels_for(device), tokens=256).rows
    passes, pool = Passes(rows), rows.pool
    rows.identity = rows.identity[:, :0]
    rows.bind_pool(pool[:8]), rows.bind_pool(pool)
    passes.select(0, torch.full((1, 8), -1, dtype=torch.int32, device=device), requests=1, decodes=True)
    assert passes.attend(0, lambda one: one.table).tolist() == [[*range(64)]]


@pytest.mark.parametrize("ahead", [False, True])
def test_a_group_s_later_layers_can_be_fetched_after_its_first(backend, ahead):
    (device, kernels), layout = backend, small_layout(SMALL_GLM, "fp8", kv_lora_rank=512, qk_rope_head_dim=64)
    engine = HostEngine(layout, device, kernels, tokens=256, hot_rows=64, verify_rows=1)
    rows, (group, layers) = engine.rows, max(layout.groups.items(), key=lambda item: len(item[1]))
    rows.host.memory.tensor.random_(64)
    passes = Passes(rows)
    pages = engine.ledger.admit("a", 100, True).host_pages
    orders = Orders.for_step(engine.ledger, {"a": 99}, {"a": 1}, ["a"])
    rows.apply(orders.placement)
    rows.begin([*orders.members.values()], 1, Lengths(*(ints(one, device) for one in ([0, 1], [100], [0]))))
    selected = [3, 70, 98, 0, 64, 63, 17, 41]
    on_host = [int(pages[row // 64]) * 64 + row % 64 for row in selected]

    def is_there(layer):
        found = passes.attend(layer, lambda one: one.store.read(one.entries[0]))[:, 0]
        return torch.equal(found.cpu(), rows.host.stores[group].pages[on_host, layers.index(layer)])

    passes.select(group, ints([selected], device), requests=1, decodes=True, ahead=ahead)
    assert len(layers) > 2 and [*map(is_there, layers)] == [True] + [not ahead] * (len(layers) - 1)
    for layer in layers:
        passes.join()
        assert is_there(layer)
        passes.fetch_ahead(layer)
    rows.meter.publish(), rows.meter.wait()
    assert (rows.meter.checks().checked, rows.meter.checks().wrong) == (8 * len(layers), 0)


def test_groups_of_different_sizes_each_keep_their_host_pages(device, reads_in_one_process):
    layout = small_layout(SMALL_GLM, "fp8", kv_lora_rank=512, qk_rope_head_dim=64)
    source, target = (HostEngine(layout, device, kernels_for(device), tokens=256).rows for _ in range(2))
    source.host.memory.tensor.random_(256)
    settings, rank = StagedTransfers(chunk_bytes=1 << 16), Rank(Ranks(1, 1), 0, 0)
    out, into = (Transfers(rows, settings, {}, rank, 1) for rows in (source, target))
    with closing(out), closing(into):
        ((_, _, ticket),) = out.offer({0: Cargo(b"prompt", [[5]], [3], [0])})
        into.pull("a", [ticket], Cargo(b"prompt", [[11]], [9], [0]))
        assert wait_until(lambda: into.ended_pulls(set())) == {"a": True}
    for layer in range(4):
        rows = torch.arange(64)
        assert torch.equal(
            target.layers[layer].host.read(9 * 64 + rows), source.layers[layer].host.read(3 * 64 + rows)
        )


@pytest.mark.gpu
def test_the_first_transfer_after_a_warm_up_compiles_no_checksum(reads_in_one_process):
    def compiled():
        return sum(len(cache[0]) for cache in checksum._hash_tiles_kernel.device_caches.values())

    checksum._hash_tiles_kernel.device_caches.clear()
    with ExitStack() as stack:
        both = Servers(stack, torch.device("cuda", 0), 1, 1, 1)
        both.source.warm()
        assert compiled() == 1
        both.tickets.accept("a", both.prefill())
        assert both.import_prompt() == [True] and compiled() == 1


@pytest.mark.gpu
def test_an_offer_includes_what_a_draft_model_writes_after_it(reads_in_one_process):
    with ExitStack() as stack:
        both = Servers(stack, torch.device("cuda", 0), 1, 1, 1)
        both.tickets.accept("a", both.prefill())
        assert both.import_prompt() == [True]  # The second one has nothing to set up.
        wait_until(both.is_released)
        both.tickets.accept("a", both.prefill())
        with torch.cuda.stream(torch.cuda.Stream()):  # The importer waits for the default one.
            torch.cuda._sleep(10**9)
            both.source.pool[7].fill_(41)
            both.out[0].written()
        assert both.import_prompt() == [True] and (both.targets[0].pool[30] == 41).all()


def test_too_few_tickets_name_the_setting(servers):
    both = servers(1, 1, 2)
    with pytest.raises(ValueError, match="the prefill server a decode_ranks of 2"):
        both.tickets.accept("a", both.prefill())


def test_a_lease_lasts_while_its_request_waits_in_the_engine(servers):
    both = servers(1, 1, 1, lease_seconds=1.5)
    both.into[0].importer()
    both.tickets.accept("a", both.prefill())
    both.decode_step()
    (unclaimed,) = both.out[0].offer({99: both.OFFERED})  # A later lease, which nobody renews.
    assert wait_until(both.out[0].ended_offers) == [unclaimed[0]]
    assert both.import_prompt() == [True]


def test_an_end_that_cannot_open_at_its_first_use_fails_only_that_transfer(servers, monkeypatch):
    def no_memory(*arguments):
        raise CapacityError("no room for the ring", "gpu", permanent=True)

    both = servers(1, 1, 1)
    assert not both.out[0].stats() and not both.into[0].stats()
    both.tickets.accept("a", both.prefill())
    monkeypatch.setattr(transfers, "Importer", no_memory)
    assert both.import_prompt() == [False]
    monkeypatch.setattr(transfers, "Exporter", no_memory)
    assert both.into[0].offer({3: both.OFFERED}) == [] and both.into[0].ended_offers() == [3]


def test_a_nodes_budget_is_divided_among_its_pools():
    layout, settings = load_layout("deepseek-v4-flash"), Settings.parse({"host_pool_gib": 64})
    assert Plan.of(layout, settings, 8, 262_144, 1, copies=4).host_pages == (16 << 30) // (21 * 64 * 592)
    with pytest.raises(CapacityError, match=r"needs 97\.2 GiB for the ranks of a node"):
        Plan.of(layout, settings, 8, 262_144, 1, copies=128)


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
        ({"host_pool_gib": 8, "transfer": {"decode_ranks": 0}}, "transfer.decode_ranks"),
        ({"host_pool_gib": 8, "record": {"folder": ".", "steps": 5000}}, "<= 4096 - at `record.steps`"),
        ({"host_pool_gib": 8, "try_untested_vllm": True, "verify_rows": 0}, "needs the self-check"),
        ({"host_pool_gib": 0.5}, "one request of 262,144 tokens needs 777.8 MiB"),
    ],
)
def test_a_bad_setting_is_refused_by_name(values, cause):
    with pytest.raises((ConfigError, CapacityError), match=cause):
        Plan.of(load_layout("deepseek-v4-flash"), Settings.parse(values), 8, 262_144, 1)
