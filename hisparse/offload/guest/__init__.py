"""The offload inside another engine, which owns the GPU pool and schedules in a process of its own.

docs/connectors.md describes these names.
"""

from hisparse.offload.guest.orders import Orders
from hisparse.offload.guest.plan import GuestSettings, Plan
from hisparse.offload.guest.rows import GuestRows, Lengths

__all__ = ["GuestRows", "GuestSettings", "Lengths", "Orders", "Plan"]
