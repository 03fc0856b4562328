"""Turns a worker's running totals into the increases that vLLM's statistics carry."""

import logging
import time

from hisparse.offload.meter import Meter
from hisparse_vllm.transfers import Transfers

Values = dict[str, dict[str, int]]
_READ_SECONDS = 0.25  # Between readings of the device's counters while steps run.
_log = logging.getLogger("vllm.hisparse")


class Tally:
    """Every rank reads the same rows, so only the first reports reads. Each checks its own copies."""

    def __init__(self, meter: Meter, transfers: Transfers | None, rank: int) -> None:
        self._meter, self._transfers, self._rank = meter, transfers, rank
        self._reported: Values = {}
        self._next_read = 0.0

    def increases(self, wait: bool) -> Values:
        """Unless told to wait, as when the engine is idle, it reports the counts that have arrived."""
        totals = self._row_totals(wait) if wait or time.monotonic() >= self._next_read else {}
        if self._transfers:
            direction, stats = self._transfers.stats()
            totals["hisparse_transfer_bytes_total"] = {direction: stats.bytes}
            totals["hisparse_transfer_failures_total"] = stats.failures
        found: Values = {}
        for name, values in totals.items():
            if values != (before := self._reported.get(name, {})):
                found[name] = {label: value - before.get(label, 0) for label, value in values.items()}
        self._reported |= totals
        if wrong := sum(found.get("hisparse_wrong_rows_total", {}).values()):
            _log.error("hisparse: %d rows differed from their host copies, so replies may be wrong", wrong)
        return found

    def _row_totals(self, wait: bool) -> Values:
        meter, self._next_read = self._meter, time.monotonic() + _READ_SECONDS
        meter.publish()
        if wait:
            meter.wait()
        checks = meter.checks()
        totals = {
            "hisparse_verified_rows_total": {"": checks.checked},
            "hisparse_wrong_rows_total": {"": checks.wrong},
        }
        if self._rank == 0:
            reads = meter.reads()
            for name, kind in (("resident_hits", "resident"), ("hits", "hits"), ("misses", "misses")):
                totals[f"hisparse_cache_{name}_total"] = {
                    str(n): getattr(own, kind) for n, own in reads.items()
                }
            totals["hisparse_host_to_device_bytes_total"] = meter.link(reads, checks).host_to_device_bytes
        return totals
