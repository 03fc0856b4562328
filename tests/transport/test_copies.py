"""Copies within a process: extents, movers and their kernel."""

import numpy as np
import pytest
import torch

from hisparse.errors import LayoutError
from hisparse.kernels.bytes.extents import copy_extents_triton
from hisparse.transport.extents import Extents, pair
from hisparse.transport.mover import LocalMover, NixlMover
from tests.transport.support import noise


@pytest.mark.parametrize("kind", [LocalMover, NixlMover])
@pytest.mark.parametrize(("count", "size"), [(0, 64), (5, 1001), (300, 4112)])
@pytest.mark.parametrize("to_host", [True, False])
def test_a_mover_copies_the_listed_pages_and_nothing_else(device, guarded, kind, count, size, to_host):
    _, source = guarded(400, size, device, not to_host)
    whole, target = guarded(400, size, device, to_host)
    data, reads, writes = noise(400, size), torch.randperm(400)[:count], torch.randperm(400)[:count]
    expected = whole.cpu().clone()
    expected[writes, :size] = data[reads]
    mover = kind(device)
    if device.type == "cuda" and to_host:
        staged = data.to(device)
        torch.cuda._sleep(50_000_000)  # The copy must wait for the write below.
    source.copy_(staged if device.type == "cuda" and to_host else data)
    mover.copy(Extents.pages(source, reads.numpy()), Extents.pages(target, writes.numpy()))
    mover.wait()
    assert torch.equal(whole.cpu(), expected)
    with pytest.raises(LayoutError, match="cannot be copied to a place for"):
        mover.copy(Extents.pages(source, [0]), Extents.pages(target, [0, 1]))
    mover.close()


def test_the_kernel_copies_ranges_of_any_length(triton_device):
    source, target = noise(200_000, device=triton_device), torch.zeros(200_000, dtype=torch.uint8)
    table = [(16 * n, 100_000 + 48 * n, 16 + n % 2 * 16) for n in range(40)] + [(4096, 32, 70_000)]
    result = target.to(triton_device, copy=True)
    copy_extents_triton(source, result, torch.tensor(table, device=triton_device))
    for read, write, size in table:
        target[write : write + size] = source[read : read + size]
    assert torch.equal(result.cpu(), target)


def test_no_copy_spans_two_registrations():
    memory = torch.empty(1000, dtype=torch.uint8)
    source, target = Extents.of(memory[30:330]), Extents.pages(memory.view(10, 100), [7, 8, 2])
    copies = pair(source, target, border=64)
    reads, writes = (np.concatenate([row[side] + np.arange(row[2]) for row in copies]) for side in (0, 1))
    assert reads.tolist() == [*range(30, 330)] and writes.tolist() == [*range(700, 900), *range(200, 300)]
    assert (copies[:, :2] // 64 == (copies[:, :2] + copies[:, 2:] - 1) // 64).all()


def test_pages_outside_a_tensor_or_with_gaps_inside_are_refused():
    for number in (-1, 4):
        with pytest.raises(LayoutError, match=f"page {number} is not one of the tensor's 4"):
            Extents.pages(noise(4, 8), [0, number])
    with pytest.raises(LayoutError, match="contiguous"):
        Extents.of(noise(4, 8).T)
