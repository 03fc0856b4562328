"""READs that hang. tests/server/test_disaggregation.py has the faults between whole workers."""

import os
import signal
import subprocess
import sys
import threading
import time

import msgspec
import pytest
import torch

from hisparse.errors import TransferError
from hisparse.transport import wire
from hisparse.transport.extents import Extents
from hisparse.transport.reader import Reader
from tests.support import ROOT, wait_until
from tests.transport.support import noise

FREEZING_EXPORTER = """
import os, signal, sys, msgspec, torch
from hisparse.transport import wire
from hisparse.transport.exporter import Exporter
from hisparse.transport.extents import Extents
from hisparse.transport.settings import TransferSettings
exporter = Exporter(TransferSettings(chunk_bytes=1 << 16), {"rows": "fp8"}, torch.device("cpu"))
for _ in range(3):
    ticket = exporter.offer([Extents.of(torch.full((1 << 16,), 7, dtype=torch.uint8))])
    print(msgspec.json.encode(ticket).decode(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def peer(ends, monkeypatch):
    """An exporter in another process, which dies before `ends` close. Its `tickets` are for 64 KiB of 7s."""
    monkeypatch.setenv("UCX_TLS", "tcp,self")  # Over TCP, a READ needs the peer to be awake.
    command, pipe = [sys.executable, "-c", FREEZING_EXPORTER], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as peer:
        try:
            peer.tickets = [msgspec.json.decode(peer.stdout.readline(), type=wire.Ticket) for _ in range(3)]
            yield peer
        finally:
            peer.kill()


def freeze(peer):
    peer.send_signal(signal.SIGSTOP)
    os.waitpid(peer.pid, os.WUNTRACED)


@pytest.mark.parametrize(("path", "fate"), [("staged", signal.SIGKILL), ("direct", signal.SIGCONT)])
def test_memory_under_a_hung_read_is_held_until_the_peer_answers_or_dies(ends, peer, monkeypatch, path, fate):
    healthy, importer = ends(path=path, slots=2)
    target = torch.zeros(1 << 16, dtype=torch.uint8)
    importer.pull(peer.tickets[0], [Extents.of(target)]).wait()
    read, reading = importer._agent.read, threading.Event()

    def freeze_then_read(*arguments):
        monkeypatch.setattr(importer._agent, "read", read)
        freeze(peer)
        reading.set()
        return read(*arguments)

    monkeypatch.setattr(importer._agent, "read", freeze_then_read)
    pull = importer.pull(peer.tickets[1], [Extents.of(target.zero_())])
    assert reading.wait(30)
    pull.cancel()
    with pytest.raises(TransferError, match="cancelled"):
        pull.wait()
    importer.pull(healthy.offer([Extents.of(noise(300_000))]), [Extents.of(noise(300_000))]).wait()
    time.sleep(0.1)
    assert (pull.settled, importer.stats().slots_in_use) == ((True, 1) if path == "staged" else (False, 0))
    peer.send_signal(fate)
    wait_until(lambda: pull.settled and importer.stats().slots_in_use == 0)
    # The late READ was of the first chunk, which is a quarter of a slot.
    assert target.tolist() == [7 if path == "direct" else 0] * (1 << 14) + [0] * (3 << 14)


def test_a_frozen_peer_traps_one_slot_however_many_pulls_it_serves(ends, peer, monkeypatch):
    healthy, importer = ends(slots=2)
    first, *targets = (torch.zeros(1 << 16, dtype=torch.uint8) for _ in range(3))
    importer.pull(peer.tickets[0], [Extents.of(first)]).wait()
    read, all_ready = Reader.read, threading.Barrier(3, lambda: (freeze(peer), patch.undo()), 30)
    with monkeypatch.context() as patch:
        patch.setattr(Reader, "read", lambda *arguments: (all_ready.wait(), read(*arguments)))
        pulls = [importer.pull(t, [Extents.of(to)]) for t, to in zip(peer.tickets[1:], targets, strict=True)]
        all_ready.wait()
    importer.pull(healthy.offer([Extents.of(noise(300_000))]), [Extents.of(noise(300_000))]).wait()
    peer.send_signal(signal.SIGCONT)
    for pull, target in zip(pulls, targets, strict=True):
        pull.wait()
        assert (target == 7).all()
