"""The benchmark's other process: it holds one prefilled request, and exports it whenever asked."""

import multiprocessing
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from hisparse.bench.synthetic import fill_compressor_state, fill_history
from hisparse.bench.transfer.contents import digest
from hisparse.cache import shipping
from hisparse.cache.manager import KVManager
from hisparse.errors import HisparseError, TransferError
from hisparse.layout.layout import Layout
from hisparse.offload.settings import CacheSettings
from hisparse.transport.exporter import Exporter
from hisparse.transport.settings import TransferSettings

_ANSWER_SECONDS = 600


class Route(NamedTuple):
    """A way to transfer. The exporter's ring is in host memory if `from_host`."""

    settings: TransferSettings
    from_host: bool = False


class Prefiller:
    """Its first answer is the request's digest. Then each `ask` is answered with a ticket."""

    def __init__(self, layout: Layout, settings: CacheSettings, device: torch.device) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(theirs, layout, settings, device), daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, route: Route) -> None:
        self._pipe.send(route)

    def has_answered(self) -> bool:
        return self._pipe.poll()

    def answer(self) -> Any:
        with suppress(EOFError, OSError):
            if self._pipe.poll(_ANSWER_SECONDS):
                if isinstance(answer := self._pipe.recv(), HisparseError):
                    raise answer
                return answer
        raise TransferError("the benchmark's prefill process has stopped", "connection")

    def close(self) -> None:
        self._pipe.close()
        self._process.join(10)
        self._process.kill()


def _run(pipe: Connection, layout: Layout, settings: CacheSettings, device: torch.device) -> None:
    with suppress(EOFError, OSError, KeyboardInterrupt), ExitStack() as stack:
        try:
            _export_when_asked(pipe, stack, stack.enter_context(KVManager(layout, settings, device)))
        except HisparseError as error:
            pipe.send(error)


def _export_when_asked(pipe: Connection, stack: ExitStack, cache: KVManager) -> None:
    generator, identity = torch.Generator(cache.device).manual_seed(3), shipping.describe(cache.layout)
    fill_compressor_state(cache, generator)
    cache.admit(0, cache.settings.max_tokens)
    fill_history(cache, 0, cache.settings.max_tokens, generator)
    pipe.send(digest(cache, 0))
    exporters: dict[Route, Exporter] = {}
    snapshot = None
    while route := pipe.recv():
        if route not in exporters:
            exporter = Exporter(
                route.settings, identity, torch.device("cpu") if route.from_host else cache.device
            )
            exporters[route] = stack.enter_context(closing(exporter))
        if snapshot:  # Its import is over. Dropping it first makes the next one copy every block again.
            cache.drop(snapshot)
        snapshot = cache.save(0)
        pipe.send(exporters[route].offer(shipping.parts(cache, snapshot)))
        exporters[route].finished()
