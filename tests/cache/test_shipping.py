"""A request's way from one cache to another, and to its own host pool by NIXL."""

import json
from contextlib import closing

import pytest

from hisparse import CacheSettings, CapacityError, KVManager
from hisparse.cache import shipping
from hisparse.transport.exporter import Exporter
from hisparse.transport.importer import Importer
from hisparse.transport.mover import NixlMover
from hisparse.transport.ring import Slot
from hisparse.transport.settings import TransferSettings
from tests.caches import churn, read_everything, tight_cache
from tests.driver import Driver
from tests.support import SMALL_GLM, assert_one_line, small_layout

V4, GLM = small_layout(kv_format="fp8"), small_layout(SMALL_GLM)
both_models = pytest.mark.parametrize("layout", [V4, GLM], ids=["v4", "glm"])


def fragmented(layout, device, stride, **options):
    """A driver whose host pool has a gap after every `stride` pages."""
    settings = CacheSettings(
        max_requests=2, max_tokens=16 * layout.page_tokens, host_bytes=300 * layout.host_page_bytes, **options
    )
    driver = Driver(KVManager(layout, settings, device))
    host = driver.cache.pools.host
    host.free(host.allocate(300, rotated=False).reshape(-1, stride + 1)[:, :stride].ravel())
    return driver


def ship(sender, receiver, request, *lent):
    """Returns the snapshot that arrived, and the bytes that were sent."""
    settings, identity = TransferSettings(chunk_bytes=1 << 15), shipping.describe(sender.layout)
    device, original = sender.cache.device, sender.cache.save(request)
    blank = shipping.blank(receiver.cache, original.tokens, *lent)
    with (
        closing(Exporter(settings, identity, device)) as exporter,
        closing(Importer(settings, shipping.describe(receiver.layout), device)) as importer,
    ):
        ticket = exporter.offer(shipping.parts(sender.cache, original))
        importer.pull(ticket, blank.targets, skip=blank.skip).wait()
    sender.cache.drop(original)
    receiver.written = sender.written
    return blank.snapshot, importer.stats().bytes


@pytest.mark.long_except("never-always-v4", "always-auto-glm", "auto-never-glm")
@both_models
@pytest.mark.parametrize(("theirs", "ours"), [("never", "always"), ("always", "auto"), ("auto", "never")])
def test_an_import_is_exact_whatever_the_modes_and_page_numbers(device, layout, theirs, ours):
    sender, receiver = (
        fragmented(layout, device, 2, offload=theirs),
        fragmented(layout, device, 3, offload=ours),
    )
    free, page = receiver.cache.pools.host.free_pages, layout.page_tokens
    sender.admit("a", 9 * page)
    sender.step({"a": 3 * page + 7})
    first, whole_bytes = ship(sender, receiver, "a")
    sender.step({"a": 2 * page})
    second, later_bytes = ship(sender, receiver, "a", first, 2)
    assert later_bytes == whole_bytes  # Two pages more, and two held already.
    receiver.cache.drop(first)
    receiver.admit("b", 9 * page, second, history="a")
    receiver.cache.drop(second)
    read_everything(receiver, "b")
    for _ in range(4):
        receiver.step({"b": 1})
    receiver.cache.release("b")
    assert receiver.cache.pools.host.free_pages == free


def test_an_import_that_the_host_pool_cannot_take_changes_nothing():
    cache = KVManager(V4, CacheSettings(max_requests=1, max_tokens=1024, offload="always"), "cpu")
    with pytest.raises(CapacityError, match="for an import"):
        shipping.blank(cache, 1024)
    assert cache.stats().pools["host"].used == 0


@pytest.mark.long_except("auto-glm", "always-v4")
@both_models
@pytest.mark.parametrize("offload", ["auto", "always"])
def test_rows_are_exact_when_nixl_spills_the_pages(device, layout, offload):
    tokens = 6 * layout.page_tokens
    options = {"offload": offload, "max_queries": 3, "promote_pages": 1, "spill_transport": "nixl"}
    # "always" gathers prompts in spare pages. With them, "auto" would not spill.
    spare_pages = 4 if offload == "always" else 0
    with tight_cache(layout, device, 4, tokens, spare_pages, **options) as cache:
        churn(Driver(cache), 60, tokens)
        assert cache.pools.write_back.moved_bytes >= cache.stats().spilled_pages * layout.host_page_bytes > 0


@pytest.mark.parametrize("broken", [False, True])
def test_under_nixl_a_prompt_reaches_the_host_by_nixl_alone(device, monkeypatch, broken):
    if broken:
        monkeypatch.setattr(NixlMover, "copy", lambda *arguments: None)
    driver = Driver(tight_cache(V4, device, 1, 1024, spare_pages=4, offload="always", spill_transport="nixl"))
    driver.admit("a", 1024)
    driver.step({"a": 700})
    assert (driver.cache.pools.host_rows.memory.tensor == 255).all()
    if broken:
        with pytest.raises(AssertionError):
            driver.step({"a": 1})
    else:
        driver.step({"a": 1})
        assert driver.cache.stats().spilled_pages == 3
        read_everything(driver, "a")
    driver.cache.close()


SMALL_BENCH = ("bench", "transfer", "--context", "3001", "--layers", 4, "--repeats", 1, "--chunk-mib", 1)


@pytest.mark.long
def test_the_benchmark_reports_every_route_and_the_cost_to_decode(run):
    status, out, _ = run(*SMALL_BENCH, "--steps", 2, "--device", "cpu", "--json")
    result = json.loads(out)
    # 12 pages of rows, keys and ratio-128 rows; four windows; the open groups of three compressors.
    expected = 12 * (64 * 592 + 64 * 132 + 2 * 584) + 4 * 136 * 584 + 4 * (5 * 2048 + 5 * 512 + 57 * 1024)
    assert status == 0 and result["bytes"] == pytest.approx(expected, rel=0.005)
    assert [route["path"] for route in result["routes"].values()][:4] == ["staged"] * 2 + ["direct"] * 2
    assert result["decode"]["requests"] == 2


@pytest.mark.long
def test_the_benchmark_moves_fp4_keys_and_folded_groups(run):
    status, out, _ = run(*SMALL_BENCH, "--steps", 2, "--key-format", "fp4", "--device", "cpu", "--json")
    # The open ratio-128 group is 56 tokens folded into one entry, and one more token.
    expected = 12 * (64 * 592 + 64 * 68 + 2 * 584) + 4 * 136 * 584 + 4 * (5 * 2048 + 5 * 512 + 2 * 1024)
    assert status == 0 and json.loads(out)["bytes"] == pytest.approx(expected, rel=0.005)


@pytest.mark.long
def test_the_benchmark_fails_if_bytes_do_not_arrive(run, monkeypatch):
    monkeypatch.setattr(Slot, "drain", lambda *arguments: None)
    assert_one_line(run(*SMALL_BENCH, "--steps", 0, "--device", "cpu"), "differs from its original")


@pytest.mark.long
def test_the_benchmark_names_a_route_whose_bytes_came_by_the_side_channel(run, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    status, out, _ = run(*SMALL_BENCH, "--steps", 0, "--device", "cpu")
    assert (status, out.count("(by socket)")) == (0, 5)
