"""Turns a worker's running totals into the increases that vLLM's statistics carry."""

import time

import torch

from hisparse.kernels.rows.resolve import COUNTERS
from hisparse_vllm.hook import Hook
from hisparse_vllm.transfers import Transfers

Values = dict[str, dict[str, int]]
_READ_SECONDS = 0.25  # Between readings of the counters while steps run.


class Tally:
    """Every rank reads the same rows, so only the first reports reads."""

    def __init__(self, hook: Hook, transfers: Transfers | None, rank: int) -> None:
        self._hook, self._transfers, self._reports_reads = hook, transfers, rank == 0
        on_gpu = hook.device.type == "cuda"
        self._counts = torch.zeros(
            (len(hook.counters), len(COUNTERS)), dtype=torch.int64, device="cpu", pin_memory=on_gpu
        )
        self._copied = torch.cuda.Event() if on_gpu else None
        self._reported: Values = {}
        self._next_read = 0.0

    def increases(self, wait: bool) -> Values:
        """Unless told to wait, as when the engine is idle, it reports the counts that have arrived."""
        totals = self._read_totals(wait) if self._reports_reads else {}
        if self._transfers:
            direction, stats = self._transfers.stats()
            totals["hisparse_transfer_bytes_total"] = {direction: stats.bytes}
            totals["hisparse_transfer_failures_total"] = stats.failures
        found: Values = {}
        for name, values in totals.items():
            if values != (before := self._reported.get(name, {})):
                found[name] = {label: value - before.get(label, 0) for label, value in values.items()}
        self._reported |= totals
        return found

    def _read_totals(self, wait: bool) -> Values:
        hook, now = self._hook, time.monotonic()
        if not wait and now < self._next_read:
            return {}
        self._next_read = now + _READ_SECONDS
        if wait or self._copied is None:
            counts = self._counts.copy_(hook.counters.sum(1)).tolist()
        elif self._copied.query():
            counts = self._counts.tolist()
            self._counts.copy_(hook.counters.sum(1), non_blocking=True)
            self._copied.record()
        else:
            return {}
        hits, misses = (
            {
                str(layer): own[COUNTERS.index(kind)]
                for layer, own in zip(hook.plan.layers, counts, strict=True)
            }
            for kind in ("hits", "misses")
        )
        row_bytes = hook.plan.geometry.layout.row_format.row_bytes
        moved = {"decode": sum(misses.values()) * row_bytes, "prefill": hook.staged_rows * row_bytes}
        return {
            "hisparse_cache_hits_total": hits,
            "hisparse_cache_misses_total": misses,
            "hisparse_host_to_device_bytes_total": moved,
        }
