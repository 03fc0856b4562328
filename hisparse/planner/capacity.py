"""Memory per request, and how many requests fit, resident and offloaded."""

import bisect
from typing import NamedTuple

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
    max_requests_auto: int | None  # Those, and the resident ones beside them if the host is the limit.
    saves_from_tokens: int | None  # The shortest context at which offload saves GPU memory.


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
        max_requests_auto=(
            min(limits.values(), default=None)
            if settings.gpu_bytes is None
            else max(fit_under_auto(offloaded, settings.gpu_bytes, settings.host_bytes).requests, whole or 0)
        ),
        saves_from_tokens=_saves_from(layout, settings),
    )


class Fit(NamedTuple):
    requests: int
    offloaded: int  # Of those.
    pool: str  # That keeps out another offloaded one.


def fit_under_auto(sizing: Sizing, gpu_bytes: int, host_bytes: int | None) -> Fit:
    geometry, limits = sizing.geometry, sizing.limits(gpu_bytes, host_bytes)
    requests = limits[pool := min(limits, key=limits.__getitem__)]
    offloaded = requests if geometry.offloads else 0
    if pool == "host":  # Further requests are admitted whole.
        left = gpu_bytes - sizing.shared_bytes - requests * sizing.request_gpu_bytes
        more_pages = geometry.table_pages - geometry.hot_pages
        whole = sizing.request_gpu_bytes + more_pages * geometry.page_bytes  # Hot tables included.
        requests += left // whole
    return Fit(requests, offloaded, pool)


def _saves_from(layout: Layout, settings: CacheSettings) -> int | None:
    def saves(tokens: int) -> bool:
        sizing = Sizing.of(layout, structs.replace(settings, offload="auto", max_tokens=tokens))
        return sizing.request_gpu_bytes < sizing.resident().request_gpu_bytes

    contexts = range(layout.page_tokens, layout.max_tokens + 1, layout.page_tokens)
    first = bisect.bisect_left(contexts, True, key=saves)
    return contexts[first] if first < len(contexts) else None
