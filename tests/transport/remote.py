"""Exporters and importers in processes of their own, which a test can freeze and kill. They start at once."""

import multiprocessing
import os
import signal

import torch

from hisparse import Engine
from hisparse.errors import TransferError
from hisparse.transport import wire
from hisparse.transport.exporter import Exporter
from hisparse.transport.extents import Extents
from hisparse.transport.importer import Importer
from hisparse.transport.settings import TransferSettings
from tests.support import is_frozen, wait_until

SIZE, CHUNK = 300_000, 1 << 16
_CONTEXT = multiprocessing.get_context("forkserver")


def pattern(seed, size=SIZE):
    return torch.randint(1, 256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: is_frozen(pid))


def _made(kind, options):
    settings = TransferSettings(**{"chunk_bytes": CHUNK, "path": "staged"} | options)
    return kind(settings, {"rows": "fp8"}, torch.device("cpu"))


class Sender:
    def __init__(self, **options):
        self.exporter = _made(Exporter, options)

    def offer(self, seed, size=SIZE):
        return self.exporter.offer([Extents.of(pattern(seed, size))])

    def is_idle(self):
        self.exporter.finished()
        return (self.exporter.stats().pending, self.exporter.stats().slots_in_use) == (0, 0)

    def close(self):
        self.exporter.close()


class Receiver:
    def __init__(self, **options):
        self.importer, self.pulls = _made(Importer, options), []

    def start(self, tickets):
        """`tickets` are by the seed of their bytes."""
        for seed, ticket in tickets.items():
            target = torch.zeros(SIZE, dtype=torch.uint8)
            self.pulls.append((self.importer.pull(ticket, [Extents.of(target)]), seed, target))

    def outcomes(self):
        """Of each pull since the last call: "right", "wrong", or the kind of its error."""
        found, pulls, self.pulls = [], self.pulls, []
        for pull, seed, target in pulls:
            try:
                pull.wait()
                found.append("right" if torch.equal(target, pattern(seed)) else "wrong")
            except TransferError as error:
                found.append(error.fault)
        return found

    def fetch(self, tickets):
        self.start(tickets)
        return self.outcomes()

    def hold_chunks(self, then_freeze=None):
        """From now on, a pull stops at its first chunk until `go_on`, or freezes that process and goes on."""
        receive, self.held = wire.Channel.receive, True

        def receive_and_hold(channel, *kinds):
            message = receive(channel, *kinds)
            if isinstance(message, wire.Chunk) and self.held:
                if then_freeze:
                    self.held = False
                    freeze(then_freeze)
                wait_until(lambda: not self.held)
            return message

        wire.Channel.receive = receive_and_hold

    def decline_and_close(self, tickets):
        for ticket in tickets:
            self.importer.decline(ticket)
        self.close()

    def go_on(self):
        self.held = False

    def is_idle(self):
        return (self.importer.stats().pending, self.importer.stats().slots_in_use) == (0, 0)

    def close(self):
        self.importer.close()


class Prefill:
    def __init__(self, model, settings):
        self.engine = Engine(model, settings)

    def export(self, prompts, sampling):
        results = [self.engine.submit(prompt, sampling, export=True) for prompt in prompts]
        while self.engine.unfinished:
            self.engine.step()
        return [result.ticket for result in results]


def _obey(pipe, environment, kind, options):
    os.environ.clear()
    os.environ.update(environment)
    end = kind(**options)
    while True:
        name, arguments = pipe.recv()
        pipe.send(getattr(end, name)(*arguments))


class Remote:
    """Has the methods of its `kind`, and this process's environment as it is now."""

    def __init__(self, kind, **options):
        _CONTEXT.set_forkserver_preload([__name__, "nixl"])
        self._pipe, theirs = _CONTEXT.Pipe()
        environment = dict(os.environ)
        self.process = _CONTEXT.Process(target=_obey, args=(theirs, environment, kind, options), daemon=True)
        self.process.start()
        theirs.close()

    def __getattr__(self, name):
        def call(*arguments):
            self._pipe.send((name, arguments))
            assert self._pipe.poll(60), f"{name} hangs"
            return self._pipe.recv()

        return call

    def freeze(self):
        freeze(self.process.pid)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()
