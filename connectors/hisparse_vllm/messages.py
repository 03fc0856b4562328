"""What the scheduler and the workers of one server tell each other in a step."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata

from hisparse.offload.guest import Member
from hisparse.offload.placement import Placement
from hisparse.transport.wire import Ticket
from hisparse_vllm.transfers import Cargo


@dataclass
class Orders(KVConnectorMetadata):
    placement: Placement | None = None
    members: dict[str, Member] = field(default_factory=dict)
    offers: dict[int, Cargo] = field(default_factory=dict)  # By a number of the scheduler's.
    revoked: list[int] = field(default_factory=list)
    pulls: list[tuple[str, list[Ticket], Cargo | None]] = field(default_factory=list)


@dataclass
class Report(KVConnectorWorkerMetadata):
    tickets: list[tuple[int, int, Ticket]]  # Offer, rank, ticket.
    ended: list[int]  # An offer is listed once for each rank.

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.tickets + other.tickets, self.ended + other.ended)
