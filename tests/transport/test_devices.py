"""Which GPU the transfers' threads use, and whether other processes can open the ring."""

import threading

import pytest
import torch

from hisparse.memory.device import thread_binder
from hisparse.transport import exporter, importer
from hisparse.transport.extents import Extents
from hisparse.transport.ring import Slot
from tests.support import run_python
from tests.transport.support import noise

RING_UNDER_ANOTHER_ALLOCATOR = """
import ctypes, gc, torch
from hisparse.transport.exporter import Exporter
from hisparse.transport.extents import Extents
from hisparse.transport.importer import Importer
from hisparse.transport.ring import Ring
from hisparse.transport.settings import TransferSettings

device, driver = torch.device("cuda", 0), ctypes.CDLL("libcuda.so.1")

def exports(address):
    return driver.cuIpcGetMemHandle(ctypes.create_string_buffer(64), ctypes.c_uint64(address)) == 0

source = torch.randint(1, 256, (5 << 20,), dtype=torch.uint8, device=device)
assert not exports(source.data_ptr()), "torch's own memory can be shared, so this shows nothing"
memory = Ring(2, 1 << 20, device).memory
gc.collect()
address = memory.data_ptr()
assert exports(address) and memory.device == device and len(memory) == 2 << 20 and not memory.any()
del memory
gc.collect()
assert not exports(address), "the ring was not freed"

settings, target = TransferSettings(chunk_bytes=1 << 20, path="staged"), torch.zeros_like(source)
sender, receiver = Exporter(settings, {}, device), Importer(settings, {}, device)
receiver.pull(sender.offer([Extents.of(source)]), [Extents.of(target)]).wait()
receiver.close(), sender.close()
assert torch.equal(source, target)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_the_ring_can_be_shared_when_torchs_memory_cannot(allocator):
    done = run_python("-c", RING_UNDER_ANOTHER_ALLOCATOR, PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert done.returncode == 0, done.stderr[-3000:]


def test_each_thread_binds_itself_to_the_device_before_it_copies(device, ends, monkeypatch):
    thread, seen = threading.local(), set()

    def binder(wanted):
        bind = thread_binder(wanted)
        return lambda: (bind(), setattr(thread, "device", wanted))

    def watched(name, method):
        return lambda *arguments: (seen.add((name, getattr(thread, "device", None))), method(*arguments))

    for module in (exporter, importer):
        monkeypatch.setattr(module, "thread_binder", binder)
    for name in ("pack", "drain"):
        monkeypatch.setattr(Slot, name, watched(name, getattr(Slot, name)))
    sender, receiver = ends(device)
    source, target = noise(64, device=device), noise(64, device=device)
    receiver.pull(sender.offer([Extents.of(source)]), [Extents.of(target)]).wait()
    assert seen == {("pack", device), ("drain", device)}


@pytest.mark.parametrize(("name", "index"), [("cuda:2", 2), ("cuda", 3)])
def test_a_device_without_a_number_is_that_of_the_thread_that_named_it(monkeypatch, name, index):
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    bind = thread_binder(torch.device(name))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    bind()
    assert chosen == [index]
