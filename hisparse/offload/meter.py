"""Counts what crosses the host link, and mirrors the device's counters where any thread can read them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hisparse.kernels.rows.resolve import COUNTERS
from hisparse.kernels.rows.stopwatch import press_torch, press_triton
from hisparse.kernels.rows.verify import VERDICTS
from hisparse.layout.layout import Layout
from hisparse.offload.stats import CheckCounts, LinkStats, ReadCounts
from hisparse.units import ceil_div

_WAITED, _STAGED, _RESTORED = 1, 2, 5  # Places in the totals. A time follows its stopwatch's start.
_TIMED_GROUPS = 7  # Timing a wait takes two launches, so this many evenly spaced groups stand for all.
_MISSES, _OWN_WRONG = COUNTERS.index("misses"), VERDICTS.index("wrong since admission")


class Meter:
    """`reads`, `checks` and `link` touch no device. They tell of the last `publish` that it has reached.

    Bytes are those of the rows themselves, without padding.
    """

    def __init__(self, layout: Layout, counters: Tensor, verifies: bool = False) -> None:
        on_gpu = counters.is_cuda
        self.times_fetches = False  # Set it before any capture.
        self.appended_rows = 0  # Written through to the host, summed over the layers.
        self.pages_in = self.pages_out = 0
        self.state_bytes_in = self.state_bytes_out = 0
        self._layout, self._groups = layout, layout.groups
        self._timed_groups = list(self._groups)[:: ceil_div(len(self._groups), _TIMED_GROUPS) or 1]
        self._totals = counters.new_zeros(_RESTORED + 1)
        self.verdicts = counters.new_zeros((counters.shape[1] * verifies, len(VERDICTS)))
        self._mirrors = [
            (torch.zeros(tensor.shape, dtype=torch.int64, device="cpu", pin_memory=on_gpu), tensor)
            for tensor in (counters, self._totals, self.verdicts)
        ]
        self._seen_counters, self._seen_totals, self._seen_verdicts = (
            mirror.numpy() for mirror, _ in self._mirrors
        )
        self._published = torch.cuda.Event() if on_gpu else None
        self._press = press_triton if on_gpu else press_torch
        self._taken_misses = np.zeros(counters.shape[1], dtype=np.int64)

    @contextmanager
    def waiting(self, group: int, for_fetch: bool) -> Iterator[None]:
        """Counts the time that the current stream spends in the block as a wait for the group's rows."""
        if timed := for_fetch and self.times_fetches and group in self._timed_groups:
            self._press(self._totals, False)
        yield
        if timed:
            self._press(self._totals, True)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Adds the time that the current stream spends in the block to `restore_seconds`."""
        self._press(self._totals[_RESTORED - 1 :], False)
        yield
        self._press(self._totals[_RESTORED - 1 :], True)

    def warm(self) -> None:
        """Compiles the stopwatch, and counts nothing."""
        for stop in (False, True):
            self._press(self._totals.clone(), stop)

    @property
    def restore_seconds(self) -> float:
        return int(self._seen_totals[_RESTORED]) / 1e9

    def count_staged(self, host_slots: Tensor) -> None:
        """Counts the rows of one layer that a prefill chunk reads from the host; -1 is none."""
        self._totals[_STAGED].add_((host_slots >= 0).sum())

    def publish(self) -> None:
        """Queues a copy of the device's counters behind the work launched so far. It does not wait."""
        for mirror, tensor in self._mirrors:
            mirror.copy_(tensor, non_blocking=True)
        if self._published:
            self._published.record()

    def wait(self) -> None:
        """Returns when the last `publish` has arrived."""
        if self._published:
            self._published.synchronize()

    def take_misses(self) -> list[int]:
        """Each line's misses since the last call."""
        self.wait()
        before, self._taken_misses = self._taken_misses, self._seen_counters[..., _MISSES].sum(0)
        return (self._taken_misses - before).tolist()

    def begin_request(self, line: int) -> None:
        self.verdicts[line : line + 1, _OWN_WRONG].zero_()

    def lines_with_wrong_rows(self) -> set[int]:
        """Those whose present request has failed a check. It waits for all work launched so far."""
        return set(self.verdicts.cpu().numpy()[:, _OWN_WRONG].nonzero()[0].tolist())

    def checks(self) -> CheckCounts:
        return CheckCounts(*self._seen_verdicts[:, :_OWN_WRONG].sum(0).tolist())

    def reads(self) -> dict[int, ReadCounts]:
        counts = self._seen_counters.sum(1).tolist()
        return {group: ReadCounts(*own) for group, own in zip(self._groups, counts, strict=False)}

    def link(self, reads: dict[int, ReadCounts], checks: CheckCounts) -> LinkStats:
        row = self._layout.row_format.row_bytes
        page, totals = row * self._layout.rows_per_page, self._seen_totals.tolist()
        return LinkStats(
            host_to_device_bytes={
                "decode": row * sum(own.misses * len(self._groups[group]) for group, own in reads.items()),
                "prefill": row * totals[_STAGED],
                "pages": page * self.pages_in,
                "state": self.state_bytes_in,
                "verify": row * checks.checked,
            },
            device_to_host_bytes={
                "append": row * self.appended_rows,
                "pages": page * self.pages_out,
                "state": self.state_bytes_out,
            },
            fetch_wait_seconds=totals[_WAITED] / 1e9 * len(self._groups) / max(len(self._timed_groups), 1),
        )
