"""A snapshot's copies run beside other requests' steps, and nothing uses or frees their ends too early."""

import pytest

from hisparse.cache import snapshots
from tests.cache.test_snapshots import driver_for
from tests.caches import read_everything
from tests.late import resume_in_background
from tests.support import small_layout

PAGE = 256


@pytest.fixture
def driver(device):
    """Requests "other" and "a" run, and the blocks of "a" lie further in."""
    driver = driver_for(small_layout(kv_format="fp8"), device, "always", pages=8)
    for request in ("other", "a"):
        driver.admit(request, 8 * PAGE)
        driver.step({request: 4 * PAGE})
    return driver


def spoil_free_memory(cache):
    arena, host = cache.pools.arena, cache.pools.host
    arena.blocks.units[: len(arena.blocks.units) - arena.blocks.count] = 255
    free = cache.pools.host_rows.extents((host.references == 0).nonzero()[0])
    cache.stats()  # Waits for the device, which may still read them.
    for start, size in zip(free.starts, free.sizes, strict=True):
        free.memory[start : start + size] = 255


@pytest.mark.parametrize("event", ["step", "release", "drop", "save"])
def test_a_resume_ends_before_anything_needs_it(driver, monkeypatch, event):
    cache = driver.cache
    snapshot = cache.save("a")
    cache.release("a"), spoil_free_memory(cache)
    held = resume_in_background(cache, monkeypatch)
    driver.admit("turn", 8 * PAGE, snapshot, history="a")
    driver.check_whole_histories(driver.step({"other": 1}), ["other"])
    assert len(held) == 1 and cache.is_being_copied("turn")
    if event == "release":
        cache.release("other")
    elif event == "drop":
        cache.drop(snapshot)
    elif event == "save":
        snapshot = cache.save("turn")
        cache.release("turn")
        driver.admit("turn", 8 * PAGE, snapshot, history="a")
    spoil_free_memory(cache)
    read_everything(driver, "turn")
    assert not held


@pytest.mark.parametrize("least_bytes", [0, 1 << 30], ids=["large", "small"])
def test_a_turn_can_resume_from_a_snapshot_that_is_still_being_saved(driver, monkeypatch, least_bytes):
    cache = driver.cache
    held = resume_in_background(cache, monkeypatch)
    monkeypatch.setattr(snapshots, "BACKGROUND_BYTES", least_bytes)
    snapshot = cache.save_in_background("a")
    driver.step({"other": 1})
    assert len(held) == 1
    driver.admit("turn", 8 * PAGE, snapshot, history="a")
    assert cache.is_being_copied("turn") == (not least_bytes)
    read_everything(driver, "turn")


def test_a_lone_request_has_nothing_to_run_beside(driver, monkeypatch):
    cache = driver.cache
    snapshot = cache.save("a")
    cache.release("a"), cache.release("other"), spoil_free_memory(cache)
    held = resume_in_background(cache, monkeypatch)
    driver.admit("turn", 8 * PAGE, snapshot, history="a")
    assert not held and not cache.is_being_copied("turn")
    read_everything(driver, "turn")
