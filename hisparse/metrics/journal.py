"""The latest finished requests. Each also goes to the log and to OpenTelemetry."""

import logging
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice

from hisparse.metrics.requests import MAX_LISTED, RequestList, RequestReport
from hisparse.metrics.tracing import span_writer


class Finished:
    def __init__(self, log: logging.Logger | None) -> None:
        self._log, self._write_span = log, span_writer()
        self._reports: deque[RequestReport] = deque(maxlen=MAX_LISTED)

    def listed_after(self, unfinished: Iterable[RequestReport], count: int) -> RequestList:
        """It takes only the first of the `count` unfinished ones."""
        reports = [*islice(unfinished, MAX_LISTED), *reversed(self._reports)]
        return RequestList(unfinished=count, requests=reports)

    def add(self, report: RequestReport, headers: Mapping[str, str]) -> None:
        self._reports.append(report)
        figures: dict[str, float] = {f"{phase}_seconds": spent for phase, spent in report.seconds.items()}
        for name in ("prompt_tokens", "cached_tokens", "generated_tokens", "fetched_rows", "preemptions"):
            figures[name] = getattr(report, name)
        if self._log:
            words = " ".join(f"{name}={round(value, 4)}" for name, value in figures.items())
            self._log.info("Request %r choice %d ended: %s %s", report.id, report.choice, report.state, words)
        if self._write_span:
            self._write_span(report, figures, headers)
