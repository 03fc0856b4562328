"""A request that begins with shared pages takes from the host only those that the GPU lacks."""

import pytest

from hisparse.kernels.backend import kernels_for
from tests.offload.host_engine import HostEngine
from tests.offload.test_guest import LAYOUT, traffic


@pytest.fixture
def engine(device):
    engine = HostEngine(LAYOUT, device, kernels_for(device), offload="auto", hot_rows=64, blocks=32)
    assert engine.is_exact({"a": 1100}, 0)
    return engine


def loaded_pages(engine):
    return traffic(engine.rows)[1]["pages"] / (2 * 64)


def reads_its_own_pages(engine, *names):
    """In a prompt's step and in a decode."""
    exact = engine.is_exact(dict.fromkeys(names, 300), 0)
    exact &= engine.is_exact(dict.fromkeys(names, 1), len(names))
    return exact and not any(engine.ledger.requests[name].has_hot_buffer for name in names)


def test_the_pages_of_a_running_request_are_copied_on_the_gpu(engine):
    engine.branch("b", "a", 3)
    assert reads_its_own_pages(engine, "b") and loaded_pages(engine) == 0


def test_the_pages_of_a_finished_request_count_as_free_and_are_taken_again(engine):
    blocks = engine.ledger.tables.pages("resident", 0, 0, 4).tolist()
    kept = engine.finish("a")
    assert engine.blocks.free_blocks() == 31
    engine.resume("b", *kept), engine.resume("c", *kept)
    assert reads_its_own_pages(engine, "b", "c") and loaded_pages(engine) == 0
    assert engine.ledger.tables.pages("resident", engine.ledger.requests["b"].line, 0, 4).tolist() == blocks


@pytest.mark.parametrize("lost", [1, 4])
def test_those_that_had_another_use_come_from_the_host_once(engine, lost):
    kept = engine.finish("a")
    taken = engine.blocks.take(31 - 4 + lost)
    engine.rows.pool[taken] = 165
    engine.blocks.give_back(taken)
    engine.resume("b", *kept), engine.resume("c", *kept)
    assert reads_its_own_pages(engine, "b", "c") and loaded_pages(engine) == lost


@pytest.mark.parametrize("running", [False, True])
def test_a_short_turn_reads_a_long_history_from_the_host_while_its_pages_come_back(device, running):
    options = {"offload": "auto", "hot_rows": 64, "blocks": 200, "tokens": 80 * 256}
    engine = HostEngine(LAYOUT, device, kernels_for(device), **options)
    engine.prefill("a", 78 * 256)
    engine.ledger.residency.place(engine.ledger.requests["a"], 3)
    engine.branch("b", "a", 78) if running else engine.resume("b", *engine.finish("a"))
    assert engine.ledger.requests["b"].resident == 3
    assert engine.is_exact({"b": 40}, 0) and engine.ledger.requests["b"].has_hot_buffer
    assert all(engine.is_exact({"b": 1}, 1) for _ in range(6))
    assert not engine.ledger.requests["b"].has_hot_buffer


def test_a_request_that_never_began_stands_in_for_nothing(engine):
    pages, written = engine.finish("a")
    engine.blocks.give_back(engine.take_all_blocks())
    for name in ("waits for an import", "aborted"):
        engine.ledger.admit(name, 1024, True, pages)
    assert engine.is_exact({"other": 5}, 0)
    engine.ledger.arrive(engine.ledger.requests["aborted"], 1024)
    engine.ledger.release("aborted")
    engine.resume("b", pages, written)
    assert reads_its_own_pages(engine, "b") and loaded_pages(engine) == 4


def test_rows_from_before_a_host_page_was_used_again_are_not_taken(engine):
    before = set(engine.ledger.requests["a"].host_pages[:4].tolist())
    engine.release("a")
    with engine.spilling_all():
        assert engine.is_exact({"b": 1100}, 0)
    pages, written = engine.finish("b")
    assert len(before & set(pages.tolist())) >= 3
    engine.resume("c", pages, written)
    assert reads_its_own_pages(engine, "c") and loaded_pages(engine) == 4
