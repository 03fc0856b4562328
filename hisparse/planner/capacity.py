"""Memory per request, and how many requests fit, resident and offloaded."""

from msgspec import Struct, structs

from hisparse.cache.sizing import Sizing
from hisparse.layout.layout import Layout
from hisparse.offload.settings import CacheSettings


class Plan(Struct, frozen=True, kw_only=True):
    """The first three sizes are per request. The shared ones are paid once, for staging and alignment."""

    version: int = 1
    model: str
    context: int
    hot_rows: int
    gpu_bytes_resident: int
    gpu_bytes_offloaded: int
    host_bytes: int
    shared_gpu_bytes_resident: int
    shared_gpu_bytes_offloaded: int
    max_requests_resident: int | None
    max_requests_offloaded: int | None
    limited_by: str | None  # The pool that sets `max_requests_offloaded`.


def make_plan(layout: Layout, settings: CacheSettings) -> Plan:
    """Plans for requests of `settings.max_tokens`, within whichever budgets the settings give."""
    offloaded = Sizing.of(layout, structs.replace(settings, offload="auto"))
    resident = offloaded.resident()
    whole = resident.limits(settings.gpu_bytes).get("gpu")
    if whole and whole > offloaded.limits(settings.gpu_bytes)["gpu"]:
        offloaded = resident  # The spill area would cost more than it gains, so "auto" keeps them whole.
    limits = offloaded.limits(settings.gpu_bytes, settings.host_bytes)
    return Plan(
        model=layout.name,
        context=settings.max_tokens,
        hot_rows=offloaded.geometry.hot_rows,
        gpu_bytes_resident=resident.request_gpu_bytes,
        gpu_bytes_offloaded=offloaded.request_gpu_bytes,
        host_bytes=offloaded.request_host_bytes,
        shared_gpu_bytes_resident=resident.shared_bytes,
        shared_gpu_bytes_offloaded=offloaded.shared_bytes,
        max_requests_resident=whole,
        max_requests_offloaded=min(limits.values(), default=None),
        limited_by=min(limits, key=limits.__getitem__, default=None),
    )
