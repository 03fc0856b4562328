"""Our metrics inside another engine, whose statistics carry a counter's increases and a gauge's value."""

import logging
import time
from typing import NamedTuple

from hisparse.offload.guest.conversations import Conversations
from hisparse.offload.guest.transfers import Transfers
from hisparse.offload.ledger import Ledger
from hisparse.offload.meter import Meter
from hisparse.transport.stats import FAILURES

Values = dict[str, dict[str, float]]
_READ_SECONDS = 0.25  # Between readings while steps run.
_log = logging.getLogger("hisparse")


class Metric(NamedTuple):
    label: str  # "" for none, and then its one value has that key too.
    help: str


# A name that ends in _total is a counter, and is reported as its increase. Any other is a gauge.
METRICS = {
    "hisparse_cache_resident_hits_total": Metric(
        "layer", "Rows selected in decode and found in a resident page."
    ),
    "hisparse_cache_hits_total": Metric("layer", "Rows selected in decode and found in a hot buffer."),
    "hisparse_cache_misses_total": Metric("layer", "Rows selected in decode and fetched from the host."),
    "hisparse_host_to_device_bytes_total": Metric("path", "Bytes of rows that one rank read from the host."),
    "hisparse_pool_used_bytes": Metric("pool", "Bytes that requests and leases hold."),
    "hisparse_pool_capacity_bytes": Metric("pool", "The size of a pool."),
    "hisparse_pool_reclaimable_bytes": Metric("pool", "Used bytes that admission may take back."),
    "hisparse_spilled_pages_total": Metric("", "Pages that left the GPU."),
    "hisparse_promoted_pages_total": Metric("", "Spilled pages that came back."),
    "hisparse_remembered_conversations": Metric("", "Texts in the host pool that no other there continues."),
    "hisparse_remembered_bytes": Metric("", "Host bytes of those texts, shared with requests or not."),
    "hisparse_resumes_total": Metric("", "Requests that took blocks from the host pool."),
    "hisparse_resume_seconds_total": Metric("", "Time in which those blocks were copied."),
    "hisparse_verified_rows_total": Metric("", "Rows compared with their host copies."),
    "hisparse_wrong_rows_total": Metric("", "Rows that differed from their host copies."),
    "hisparse_transfer_bytes_total": Metric("direction", "Bytes of whole transfers between servers."),
    "hisparse_transfer_failures_total": Metric("fault", "Transfers between servers that failed."),
}


def merged(earlier: Values, later: Values) -> Values:
    values = {name: dict(own) for name, own in earlier.items()}
    for name, news in later.items():
        own = values.setdefault(name, {})
        for label, value in news.items():
            own[label] = value + (own.get(label, 0) if name.endswith("_total") else 0)
    return values


class PoolTally:
    """The scheduler's figures."""

    def __init__(self, ledger: Ledger, conversations: Conversations) -> None:
        self._ledger, self._conversations, self._counts = ledger, conversations, (0, 0, 0)
        self._next_read = 0.0

    def read(self, gpu_bytes: int, needed_gpu_bytes: int, available_host_pages: int) -> Values:
        """Takes the size of the engine's pool, and what is used of it besides pages that can be spilled.

        While requests run, most calls return nothing: an engine sends and records whatever it gets.
        """
        if self._ledger.requests and time.monotonic() < self._next_read:
            return {}
        self._next_read = time.monotonic() + _READ_SECONDS
        ledger, page_bytes = self._ledger, self._ledger.geometry.layout.host_page_bytes
        counts = (
            ledger.residency.spilled_pages,
            ledger.residency.promoted_pages,
            self._conversations.resumes,
        )
        spilled, promoted, resumes = (now - before for now, before in zip(counts, self._counts, strict=True))
        self._counts, index = counts, self._conversations.index
        return {
            "hisparse_pool_capacity_bytes": {"gpu": gpu_bytes, "host": ledger.host.pages * page_bytes},
            "hisparse_pool_used_bytes": {
                "gpu": needed_gpu_bytes + ledger.spillable_bytes,
                "host": (ledger.host.pages - available_host_pages) * page_bytes,
            },
            "hisparse_pool_reclaimable_bytes": {"gpu": ledger.spillable_bytes},
            "hisparse_spilled_pages_total": {"": spilled},
            "hisparse_promoted_pages_total": {"": promoted},
            "hisparse_remembered_conversations": {"": index.conversations},
            "hisparse_remembered_bytes": {"": index.held_bytes},
            "hisparse_resumes_total": {"": resumes},
        }


class Tally:
    """A rank's figures. Every rank of a stage reads the same rows, so only the first reports reads."""

    def __init__(
        self, meter: Meter, transfers: Transfers | None, rank: int, log: logging.Logger = _log
    ) -> None:
        self._log = log
        self._meter, self._transfers, self._rank = meter, transfers, rank
        self._reported: Values = {}
        self._next_read = 0.0

    def increases(self, wait: bool) -> Values:
        """Unless told to wait, as when the engine is idle, it reports the counts that have arrived."""
        totals = self._row_totals(wait) if wait or time.monotonic() >= self._next_read else {}
        if ends := self._transfers and self._transfers.stats():
            totals["hisparse_transfer_bytes_total"] = {way: stats.bytes for way, stats in ends.items()}
            totals["hisparse_transfer_failures_total"] = {
                fault: sum(stats.failures.get(fault, 0) for stats in ends.values()) for fault in FAILURES
            }
        found: Values = {}
        for name, values in totals.items():
            if values != (before := self._reported.get(name, {})):
                found[name] = {label: value - before.get(label, 0) for label, value in values.items()}
        self._reported |= totals
        if wrong := sum(found.get("hisparse_wrong_rows_total", {}).values()):
            self._log.error(
                "hisparse: %d rows differed from their host copies, so replies may be wrong", wrong
            )
        return found

    def _row_totals(self, wait: bool) -> Values:
        meter, self._next_read = self._meter, time.monotonic() + _READ_SECONDS
        meter.publish()
        if wait:
            meter.wait()
        checks = meter.checks()
        totals: Values = {
            "hisparse_verified_rows_total": {"": checks.checked},
            "hisparse_wrong_rows_total": {"": checks.wrong},
        }
        if self._rank == 0:
            reads = meter.reads()
            for name, kind in (("resident_hits", "resident"), ("hits", "hits"), ("misses", "misses")):
                totals[f"hisparse_cache_{name}_total"] = {
                    str(n): getattr(own, kind) for n, own in reads.items()
                }
            totals["hisparse_host_to_device_bytes_total"] = {**meter.link(reads, checks).host_to_device_bytes}
            totals["hisparse_resume_seconds_total"] = {"": meter.restore_seconds}
        return totals
