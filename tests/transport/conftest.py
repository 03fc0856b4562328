"""Pools with guard bytes, and pairs of real NIXL ends in this process."""

import msgspec
import pytest

from hisparse.memory.pinned import HostMemory
from hisparse.transport.exporter import Exporter
from hisparse.transport.importer import Importer
from hisparse.transport.settings import TransferSettings
from tests.transport.remote import Remote
from tests.transport.support import CPU, GUARD


@pytest.fixture
def guarded():
    """Makes pages in a host pool or on the device, with guard bytes after each."""
    pools = []

    def guarded(pages, size, device, on_host):
        pools.append(HostMemory(pages * (size + 32), device))
        whole = (pools[-1].tensor if on_host else pools[-1].tensor.to(device)).fill_(GUARD).view(pages, -1)
        return whole, whole[:, :size]

    yield guarded
    for pool in pools:
        pool.close()


@pytest.fixture
def ends():
    opened = []

    def ends(device=CPU, receiver=(), identity=(), **options):
        settings = TransferSettings(**{"chunk_bytes": 1 << 16, "path": "staged"} | options)
        opened.append(Exporter(settings, {"rows": "fp8"}, device))
        changed = msgspec.structs.replace(settings, **dict(receiver))
        opened.append(Importer(changed, {"rows": "fp8"} | dict(identity), device))
        return opened[-2:]

    yield ends
    for end in reversed(opened):
        end.close()


@pytest.fixture
def remote(ends):
    """Starts ends in other processes, which die before those of `ends` close."""
    started = []
    yield lambda kind, **options: started.append(Remote(kind, **options)) or started[-1]
    for each in started:
        each.kill()
