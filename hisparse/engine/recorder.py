"""Times an engine's steps and tokens, and gathers the counts of all its parts."""

import time
from collections import Counter
from collections.abc import Iterable

import torch

from hisparse.cache.manager import KVManager
from hisparse.engine.exports import Exports
from hisparse.engine.imports import Imports
from hisparse.engine.scheduler import Scheduler
from hisparse.engine.sequence import Sequence
from hisparse.engine.settings import EngineSettings
from hisparse.histogram import Histogram
from hisparse.metrics.snapshot import Metrics
from hisparse.transport.stats import TransferStats


class Recorder:
    """Only the engine's thread records. A snapshot takes no lock, so it may see a step half counted."""

    def __init__(
        self,
        settings: EngineSettings,
        cache: KVManager,
        scheduler: Scheduler,
        exports: Exports,
        imports: Imports,
    ) -> None:
        self._settings, self._cache, self._scheduler = settings, cache, scheduler
        self._exports, self._imports = exports, imports
        self._device = torch.cuda.get_device_name(cache.device) if cache.device.type == "cuda" else "CPU"
        self._prefill_tokens = self._prefilling = 0
        self._steps = {"decode": 0, "prefill": 0}
        self._step_seconds = {"decode": 0.0, "prefill": 0.0}
        self._first_tokens, self._later_tokens = Histogram(), Histogram()
        cache.meter.times_fetches = True

    def launched(self, batch: dict[Sequence, int]) -> None:
        """Call it before the sequences advance, while the device is busy and counting costs nothing."""
        self._cache.meter.publish()
        self._prefilling = sum(count for sequence, count in batch.items() if not sequence.decodes)

    def stepped(self, batch: Iterable[Sequence], began: float) -> None:
        for sequence in batch:
            sequence.timing.stepped(sequence.computed, sequence.decodes)
        kind = "prefill" if self._prefilling else "decode"
        self._prefill_tokens += self._prefilling
        self._steps[kind] += 1
        self._step_seconds[kind] += time.perf_counter() - began

    def fetched(self, sequences: Iterable[Sequence]) -> None:
        """Gives each sequence of a decode step its misses."""
        misses = self._cache.take_misses()
        for sequence in sequences:
            sequence.result.fetched_rows += misses[sequence.result.id]

    def extended(self, sequences: Iterable[Sequence]) -> None:
        """Each sequence has just gained a token, unless it has failed."""
        now, earlier = time.perf_counter(), []
        for sequence in sequences:
            if sequence.result.finish_reason == "error":
                continue
            if len(sequence.result.token_ids) == 1:
                self._first_tokens.add(now - sequence.waiting_since)
            else:
                earlier.append(sequence.waiting_since)
            sequence.waiting_since = now
        for since, count in Counter(earlier).items():  # Most had their last token in the same step.
            self._later_tokens.add(now - since, count)

    def snapshot(self) -> Metrics:
        scheduler, stats = self._scheduler, self._cache.stats(wait=False)
        exporter, importer = self._exports.exporter, self._imports.importer
        write_back, gpu = self._cache.write_back, stats.pools["gpu"]
        first, later = self._first_tokens.copy(), self._later_tokens.copy()
        blocked_by = scheduler.blocked_by if scheduler.waiting else None
        if blocked_by == "requests" and stats.pools["requests"].capacity < self._settings.max_requests:
            blocked_by = "gpu"  # Its budget is what made the slots so few.
        return Metrics(
            role=self._settings.role,
            device=self._device,
            offload=self._settings.offload,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            importing=len(self._imports),
            blocked_by=blocked_by or ("host" if self._imports.lack_memory else None),
            preemptions=scheduler.preemptions,
            generated_tokens=first.count + later.count,
            prefill_tokens=self._prefill_tokens,
            prefix_query_tokens=scheduler.prefix_query_tokens,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            import_hit_tokens=self._imports.reused_tokens,
            remembered_conversations=scheduler.reuse.index.conversations,
            remembered_bytes=scheduler.reuse.index.held_bytes,
            resumes=scheduler.resumes,
            resume_seconds=self._cache.meter.restore_seconds,
            steps=self._steps.copy(),
            step_seconds=self._step_seconds.copy(),
            time_to_first_token=first,
            time_per_token=later,
            pools=stats.pools,
            reclaimable_bytes={
                "gpu": max(gpu.used - gpu.reserved, 0),
                "host": scheduler.reuse.index.unused_pages * self._cache.layout.host_page_bytes,
            },
            spilled_pages=stats.spilled_pages,
            promoted_pages=stats.promoted_pages,
            reads=stats.reads,
            link=stats.link,
            checks=stats.checks,
            exports=exporter.stats() if exporter else TransferStats(),
            imports=importer.stats() if importer else TransferStats(),
            nixl_spill_bytes=write_back.moved_bytes if write_back else 0,
        )
