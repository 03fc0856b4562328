"""What an engine's scheduler and its ranks tell each other in a step."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from hisparse.offload.ledger import Ledger
from hisparse.offload.placement import Placement
from hisparse.transport.wire import Ticket


class Member(NamedTuple):
    """A request of a step. `end` is its length after it: exact for a prompt, at least that for a decode."""

    line: int
    tokens: int
    end: int
    held: int = 0  # Its tokens whose rows it began with. If it computes those again, they write none.


class Cargo(NamedTuple):
    """A prompt's state, for another server. `label` is a digest of the prompt."""

    label: bytes
    blocks: list[list[int]]  # By the engine's cache group. The first is the history.
    host_pages: list[int]
    skipped: list[int]  # By group: earlier blocks that the decoder already holds.


class Stretch(NamedTuple):
    """Blocks of the engine's pool whose copies lie end to end in host pages, after `skipped` others."""

    blocks: Sequence[int]
    of_history: bool
    host_pages: np.ndarray
    skipped: int = 0


@dataclass
class Orders:
    placement: Placement | None
    members: dict[str, Member]
    restores: list[Stretch] = field(default_factory=list)  # Before the forward pass.
    background_restores: list[Stretch] = field(default_factory=list)  # Beside it, as are the early saves.
    resumed: list[str] = field(default_factory=list)  # Requests that sit this step out for their restores.
    early_saves: list[Stretch] = field(default_factory=list)  # Of what earlier steps wrote.
    late_saves: list[Stretch] = field(default_factory=list)  # After it.
    offers: dict[int, Cargo] = field(default_factory=dict)  # By a number of the scheduler's.
    revoked: list[int] = field(default_factory=list)
    waiting: list[list[Ticket]] = field(default_factory=list)  # Of new requests, whose leases must last.
    pulls: list[tuple[str, list[Ticket], Cargo | None]] = field(default_factory=list)

    @classmethod
    def for_step(
        cls,
        ledger: Ledger,
        starts: Mapping[str, int],
        tokens: Mapping[str, int],
        new: Collection[str],
        held: Mapping[str, int] | None = None,
    ) -> Self:
        """Takes each request's tokens before the step and in it. The ledger must have room for them.

        A `new` request's earlier tokens are in its host pages, and this step may write none of those. It
        may have more tokens `held` there than it starts from.
        """
        for name in new:
            request = ledger.requests[name]
            request.oldest_rollback = (held or {}).get(name, starts[name])
            ledger.arrive(request, request.oldest_rollback)
        queries = ledger.geometry.settings.max_queries
        ledger.promote(ledger.requests[name] for name, count in tokens.items() if count <= queries)
        orders = cls(ledger.placement(), {})
        for name, count in tokens.items():
            request, end = ledger.requests[name], starts[name] + count
            request.tokens = max(end, request.oldest_rollback)
            orders.members[name] = Member(request.line, count, end, request.oldest_rollback)
        return orders


@dataclass
class Report:
    tickets: list[tuple[int, int, Ticket]]  # Offer, reader, ticket.
    ended: list[int]  # An offer is listed once for each reader.
    misses: Counter[str] = field(default_factory=Counter)  # By request, if they are asked for.
    counted: list[str] = field(default_factory=list)  # Finished ones that get no more, once for each stage.

    def aggregate(self, other: Self) -> Self:
        return type(self)(**{name: value + vars(other)[name] for name, value in vars(self).items()})
