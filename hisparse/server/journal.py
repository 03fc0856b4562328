"""The server's running and recent requests."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from msgspec import structs

from hisparse.metrics.journal import Finished
from hisparse.metrics.requests import RequestList, RequestReport
from hisparse.server.choice import Choice
from hisparse.server.protocol import ApiError, ending_by
from hisparse.server.worker import Job

_ERROR_CHARACTERS = 200
_log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    id: str
    arrived: float
    job: Job
    choice: Choice

    def report(self, ending: str | None = None) -> RequestReport:
        job, index = self.job, self.choice.index
        report = RequestReport(
            id=self.id,
            choice=index,
            arrived=self.arrived,
            state=ending or job.timings[index].phase,
            seconds=job.timings[index].seconds(),
            prompt_tokens=len(job.submissions[index].prompt),
        )
        if index >= len(job.results):  # The engine is still in the step during which it came.
            return report
        result = job.results[index]
        return structs.replace(
            report,
            cached_tokens=result.cached_tokens,
            generated_tokens=self.choice.tokens,
            fetched_rows=self.choice.fetched_rows,
            preemptions=result.preemptions,
            transfer_error=result.transfer_error and result.transfer_error[:_ERROR_CHARACTERS],
        )


class Journal:
    """Use it on the event loop. It never waits for the engine."""

    def __init__(self, logs: bool = True) -> None:
        self._unfinished: dict[Choice, _Entry] = {}
        self._finished = Finished(_log if logs else None)

    def listed(self) -> RequestList:
        return self._finished.listed_after(
            map(_Entry.report, self._unfinished.values()), len(self._unfinished)
        )

    @contextmanager
    def following(
        self, request_id: str, job: Job, choices: list[Choice], headers: Mapping[str, str]
    ) -> Iterator[Callable[[int, str], None]]:
        """Yields a function that records why a choice has ended. Those left at the end were cut short."""
        arrived, ending = time.time() - (time.perf_counter() - job.timings[0].arrived), "abort"

        def end(index: int, ending: str) -> None:
            if entry := self._unfinished.pop(choices[index], None):
                self._finished.add(entry.report(ending), headers)

        self._unfinished |= {choice: _Entry(request_id, arrived, job, choice) for choice in choices}
        try:
            yield end
        except Exception as error:
            ending = ending_by(error) if isinstance(error, ApiError) else "error"
            raise
        finally:
            for choice in choices:
                end(choice.index, ending)
