"""Checksums, from the kernel to a pull that fails by one."""

import pytest
import torch

from hisparse.errors import TransferError
from hisparse.kernels.bytes.checksum import TILE_WORDS, hash_tiles_torch, hash_tiles_triton
from hisparse.transport.extents import Extents
from hisparse.transport.ring import Checksums, Slot
from tests.transport.support import assert_released, both_paths, noise

pytestmark = pytest.mark.usefixtures("reads_in_one_process")


def test_the_hash_kernel_agrees_with_its_twin(triton_device):
    words = torch.randint(-(1 << 63), (1 << 63) - 1, (2 * TILE_WORDS + 5,))
    hashes, expected = (
        torch.zeros(3, dtype=torch.int64, device=triton_device),
        torch.ones(3, dtype=torch.int64),
    )
    hash_tiles_triton(words.to(triton_device), hashes)
    hash_tiles_torch(words, expected)
    assert torch.equal(hashes.cpu(), expected)


def test_a_checksum_notices_flipped_bits_and_exchanged_blocks(device):
    def checksum(data):
        slot, sums = Slot(0, torch.cat([data, noise(8 - len(data) % 8)]).to(device)), Checksums()
        sums.add(slot, len(data))
        return sums.values()[0]

    data = noise(20 * 16384 + 77)
    changed = [data, data.roll(8), data.roll(16384), torch.cat([data[:16384].roll(8), data[16384:]])]
    for places in ([0], [40_000], [-1], [7, 15], [7, 16384 + 7], [7, 16384 + 15]):
        changed.append(data.clone())
        changed[-1][places] ^= 128
    assert len({checksum(variant) for variant in changed}) == len(changed)
    assert checksum(data) == checksum(data)  # Whatever follows it in the slot.


@both_paths
def test_a_corrupted_chunk_fails_the_pull(device, ends, monkeypatch, path):
    exporter, importer = ends(device, path=path)
    honest = Slot.checksum

    def damage_afterwards(slot, size):
        value = honest(slot, size)
        if slot.extents.memory.data_ptr() == exporter._ring.memory.data_ptr() and size < 1 << 16:
            slot.wait()
            slot._memory[size // 2] ^= 1
            slot._memory[0].item()
        return value

    monkeypatch.setattr(Slot, "checksum", damage_afterwards)
    ticket = exporter.offer([Extents.of(noise(300_000))])
    with pytest.raises(TransferError, match="does not match its checksum"):
        importer.pull(ticket, [Extents.of(noise(300_000))]).wait()
    assert_released(exporter, importer, ticket)
