"""A guest's metrics, transfers and settings. tests/in_vllm runs them in a real engine."""

from contextlib import closing

import pytest
import torch

from hisparse import CapacityError, ConfigError, load_layout
from hisparse.kernels.backend import kernels_for
from hisparse.metrics.tally import Tally
from hisparse.offload.guest.orders import Cargo
from hisparse.offload.guest.plan import Plan
from hisparse.offload.guest.transfers import Transfers
from hisparse_vllm.settings import Settings, StagedTransfers
from tests.offload.host_engine import HostEngine
from tests.support import REAL_ROWS, small_layout, wait_until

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


def test_two_ranks_carry_their_blocks_and_between_them_every_host_row(device):
    sender, receiver = (HostEngine(LAYOUT, device, kernels_for(device)).rows for _ in range(2))
    source, target = (rows.host.memory.tensor.view(2, rows.host.pages, -1) for rows in (sender, receiver))
    source.random_(256)
    offered = Cargo(b"prompt", [[5, 9, 2], [7]], [3, 1, 8], [0, 0])
    wanted = Cargo(b"prompt", [[11, 4], [30]], [0, 6], [1, 0])  # It holds the first page already.
    pool, host = receiver.pool.clone(), target.clone()
    pool.view(4 * 64, -1)[[11, 4]] = sender.pool.view(4 * 64, -1)[
        [9, 2]
    ]  # The history has quarters of blocks.
    pool[30], host[:, [0, 6]] = sender.pool[7], source[:, [1, 8]]
    settings = StagedTransfers(chunk_bytes=1 << 16)
    for rank in range(2):
        with (
            closing(Transfers(sender, settings, {}, True, rank, 2)) as out,
            closing(Transfers(receiver, settings, {}, False, rank, 2)) as into,
        ):
            out.parts = into.parts = 4
            into.pull("a", [out.offer({7: offered})[0][2]] * 2, wanted)
            assert wait_until(lambda: into.ended_pulls(set())) == {"a": True}
            assert wait_until(out.ended_offers) == [7]
        assert torch.equal(receiver.pool, pool) and torch.equal(target, host) == (rank == 1)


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
        Plan.of(load_layout("deepseek-v4-flash"), Settings.parse(values), 8, 262_144, 1)
