"""Times the phases of vLLM's requests, in its scheduler."""

import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from hisparse.metrics.journal import Finished
from hisparse.metrics.requests import RequestList, RequestReport, Timing

_ID_CHARACTERS = 200  # A client chooses most of an id.


@dataclass
class _Entry:
    request: Request
    timing: Timing
    stages: int  # That have yet to report its last misses.
    cached: int = 0
    misses: int = 0
    transfer_error: str | None = None

    def report(self) -> RequestReport:
        request = self.request
        return RequestReport(
            id=request.request_id[:_ID_CHARACTERS],
            choice=0,
            arrived=request.arrival_time,
            state=str(request.get_finished_reason()) if request.is_finished() else self.timing.phase,
            seconds=self.timing.seconds(),
            prompt_tokens=request.num_prompt_tokens,
            cached_tokens=self.cached,
            generated_tokens=request.num_output_tokens,
            fetched_rows=self.misses,
            preemptions=request.num_preemptions,
            transfer_error=self.transfer_error,
        )


class Journal:
    def __init__(self, stages: int) -> None:
        self._stages, self._finished = stages, Finished(logging.getLogger("vllm.hisparse"))
        self._entries: dict[str, _Entry] = {}
        self._starting: dict[str, int] = {}  # Admitted, with so many tokens, and yet to gain one.

    def listed(self) -> RequestList:
        return self._finished.listed_after(map(_Entry.report, self._entries.values()), len(self._entries))

    def arrived(self, request: Request) -> None:
        if request.request_id in self._entries:  # An id may be used again as soon as its request has ended.
            self._record(request.request_id)
        timing = Timing(time.perf_counter() - max(time.time() - request.arrival_time, 0))
        self._entries[request.request_id] = _Entry(request, timing, self._stages)

    def importing(self, request: Request) -> None:
        self._entries[request.request_id].timing.importing()

    def scheduled(self, new: Mapping[str, int], preempted: Iterable[str]) -> None:
        """`new` has the first token of each request that starts or starts again."""
        for name, tokens in list(self._starting.items()):
            if (entry := self._entries[name]).request.num_tokens > tokens:
                entry.timing.stepped(entry.request.num_tokens, decodes=True)
                del self._starting[name]
        for name in self._entries.keys() & preempted:
            self._entries[name].timing.waiting(computed=0)
            self._starting.pop(name, None)
        for name, start in new.items():
            entry = self._entries[name]
            if not entry.request.num_preemptions:
                entry.cached = start
            entry.timing.admitted(prefilled=False)
            self._starting[name] = entry.request.num_tokens

    def finished(self, request: Request) -> None:
        self._entries[request.request_id].timing.end()
        self._starting.pop(request.request_id, None)

    def hear(self, output: KVConnectorOutput) -> None:
        for name in self._entries.keys() & (output.finished_recving or ()):
            self._entries[name].timing.waiting(computed=0)
        for name in self._entries.keys() & output.failed_recving:
            self._entries[name].transfer_error = "the log has the cause"
        if report := output.kv_connector_worker_meta:
            for name in self._entries.keys() & report.misses:
                self._entries[name].misses += report.misses[name]
            for name in report.counted:
                if (entry := self._entries.get(name)) and entry.request.is_finished():
                    entry.stages -= 1
                    if not entry.stages:
                        self._record(name)

    def _record(self, name: str) -> None:
        entry = self._entries.pop(name)
        self._finished.add(entry.report(), entry.request.trace_headers or {})
