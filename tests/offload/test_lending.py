"""Who gets banks, and who loses them. Only the ledger runs; a bank has 16 pages."""

import pytest

from hisparse import load_layout
from hisparse.offload.guest.plan import GuestSettings, Plan
from tests.offload.host_engine import Blocks

LAYOUT, PAGE = load_layout("deepseek-v4-flash").only([2]), 256


class Lending:
    """Requests of so many pages have only their own banks. `give` frees further blocks."""

    def __init__(self, lines=16, calm_steps=0, hot_rows=1024, **pages):
        plan = Plan.of(LAYOUT, GuestSettings(1, hot_rows=hot_rows), lines, 4000 * PAGE, 1)
        self.blocks = Blocks(3000)
        self.ledger = plan.ledger(self.blocks, LAYOUT.page_bytes, calm_steps)
        for name, count in pages.items():
            self.ledger.admit(name, count * PAGE, True).tokens = count * PAGE
        self.ledger.make_room(self.blocks.free_blocks() * LAYOUT.page_bytes + self.ledger.spillable_bytes)
        self.taken = self.blocks.take(self.blocks.free_blocks())

    def give(self, count):
        self.blocks.give_back([self.taken.pop() for _ in range(count)])

    def take(self, count):
        self.ledger.make_room(count * LAYOUT.page_bytes)
        self.taken += self.blocks.take(count)

    def decode(self, steps, names=None):
        """Returns what each request has borrowed afterwards."""
        requests = self.ledger.requests
        for _ in range(steps):
            self.ledger.promote([requests[name] for name in names or requests])
        return [len(request.borrowed) for request in requests.values()]


@pytest.mark.parametrize(("pages", "borrowed"), [(31, 0), (32, 1)])
def test_a_request_borrows_only_what_its_spilled_rows_fill(pages, borrowed):
    lending = Lending(a=pages, idle=1000)
    lending.give(16)
    assert lending.decode(1, ["a"]) == [borrowed, 0]


def test_no_request_holds_more_than_it_would_whole():
    lending = Lending(a=70, idle=1000)
    lending.give(48)
    assert lending.decode(3, ["a"]) == [3, 0]
    request = lending.ledger.requests["a"]
    for _ in range(6):
        lending.give(1)
        lending.decode(4, ["a"])
        assert request.resident + 16 * (request.has_hot_buffer + len(request.borrowed)) <= 70
    lending.give(1)
    assert lending.decode(8, ["a"]) == [0, 0] and request.resident == 70


def test_the_banks_that_are_missed_least_go_first():
    lending = Lending(short=100, long=250)
    lending.give(96)
    assert lending.decode(6) == [3, 3]
    lending.take(17)
    assert lending.decode(0) == [1, 3]
    lending.take(32)  # Without a further bank the needs would be 100 and 83, then 100 and 125.
    assert lending.decode(0) == [0, 2]


@pytest.mark.parametrize(("lines", "blocks"), [(16, 48), (5, 64)], ids=["memory", "lines"])
def test_banks_move_to_a_much_needier_request_and_stay_there(lines, blocks):
    lending = Lending(lines, short=200, long=4000)
    lending.give(blocks)
    assert lending.decode(20, ["short"]) == [3, 0]
    assert lending.decode(24) == [0, 3]
    assert all(lending.decode(1) == [0, 3] for _ in range(24))


def test_banks_do_not_move_between_similar_requests():
    lending = Lending(a=200, b=300)
    lending.give(16)
    assert lending.decode(1, ["a"]) == [1, 0]
    assert all(lending.decode(1) == [1, 0] for _ in range(24))


def test_after_a_recall_nothing_is_lent_until_memory_is_calm():
    lending = Lending(calm_steps=5, a=200)
    lending.give(16)
    assert lending.decode(1) == [1]
    lending.take(16), lending.give(16)
    assert [lending.decode(1) for _ in range(6)] == [[0]] * 5 + [[1]]


def test_without_room_for_a_bank_the_decodes_are_not_even_looked_at(monkeypatch):
    lending = Lending(a=200)
    lending.give(15)
    monkeypatch.delattr(type(lending.ledger.residency.banks), "neediest")
    assert lending.decode(16) == [0]


@pytest.mark.parametrize(("hot_rows", "borrowed"), [(16384, 3), (16448, 2)])
def test_a_hot_buffer_has_at_most_65536_slots(hot_rows, borrowed):
    lending = Lending(hot_rows=hot_rows, a=4000)
    lending.give(1000)
    assert lending.decode(5) == [borrowed]
