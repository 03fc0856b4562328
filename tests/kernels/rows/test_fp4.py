"""FP4 indexer keys, against DeepSeek's rounding as its inference program defines it."""

import math

import pytest
import torch

from hisparse.kernels.backend import TORCH, TRITON
from hisparse.kernels.rows import fp4
from hisparse.kernels.rows.paging import PagedRows
from hisparse.layout.formats import key_rotated_fp4
from tests.support import ints, poisoned_store, tokens_at

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
EVEN_CODES_FIRST = E2M1[[0, 2, 4, 6, 1, 3, 5, 7]]
HADAMARD = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)]).double()


def as_deepseek_rounds(vectors):
    """`rotate_activation`, then `fp4_act_quant` in blocks of 32, as float64."""
    rotated = ((vectors.bfloat16().double() @ HADAMARD).float() * 128**-0.5).bfloat16().double()
    blocks = rotated.unflatten(-1, (4, 32))
    scales = (
        blocks.abs().amax(-1, keepdim=True).apply_(lambda a: 2.0 ** math.ceil(math.log2(max(a / 6, 2**-126))))
    )
    nearest = ((blocks / scales).abs()[..., None] - EVEN_CODES_FIRST).abs().argmin(-1)
    return (blocks.sign() * EVEN_CODES_FIRST[nearest] * scales).flatten(-2)


def vectors(*shape):
    """Their blocks get scales of their own."""
    spread = 2.0 ** torch.randint(-3, 3, (*shape, 4, 1))
    return (torch.randn(*shape, 4, 32) * spread).flatten(-2) @ HADAMARD.float() / 128**0.5


def hard_vectors():
    found = vectors(45)
    found[0], found[1] = 0, found[1, :32].repeat(4)  # Blocks of zeros.
    found[2:4] *= torch.tensor([[2.0**-90], [2.0**50]])
    # One element spreads evenly. These give 6, which needs no larger scale, its neighbours, and 4.
    found[4:8] = 0
    found[4:8, 77] = torch.tensor([67.5, 68, 68.5, 45.25])
    return found


def read_bytes(packed):
    """One key, by the format's description."""
    words = [packed[2 * j] + 256 * packed[2 * j + 1] for j in range(32)]
    codes = [(word >> 4 * block & 15, packed[64 + block]) for block in range(4) for word in words]
    return [(-1) ** (code >> 3) * float(E2M1[code & 7]) * 2.0 ** (scale - 127) for code, scale in codes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stored_keys_are_deepseeks_to_the_bit_and_nothing_else_is_written(backend, dtype):
    (device, kernels), keys = backend, hard_vectors().to(dtype)
    expected, slots = as_deepseek_rounds(keys), torch.randperm(128)[: len(keys)]
    assert expected[5].abs().unique().tolist() == [6] and expected[1, 32:].count_nonzero() == 0
    slots[9::7], keys[9::7] = -1, torch.nan
    store, stored = poisoned_store(key_rotated_fp4(), 128, 64, device), slots >= 0
    assert store.pages.shape == (2, 1, 64 * 68)
    kernels.append(keys.to(device), (store, ints(slots, device)))
    packed = store.read(ints(range(128), device))[:, 0].cpu()
    assert [read_bytes(key) for key in packed[slots[stored]].tolist()] == expected[stored].tolist()
    assert torch.equal(packed[slots[stored]], fp4.encode(keys[stored]))
    packed[slots[stored]] = 255
    assert packed.eq(255).all()


def test_queries_are_deepseeks_to_the_bit(triton_device):
    queries = hard_vectors().view(9, 5, 128)
    expected = as_deepseek_rounds(queries)
    assert torch.equal(fp4.round_triton(queries.to(triton_device)).cpu().double(), expected)
    assert torch.equal(fp4.decode(fp4.encode(queries.to(triton_device))).cpu().double(), expected)


def check_scores(device, kernels, heads, rows, lines, positions):
    pages = -(-rows // 64)
    keys, table = vectors(2, rows), torch.randperm(2 * pages).view(2, pages)
    store = poisoned_store(key_rotated_fp4(), 2 * pages * 64, 64, device)
    slots = table[:, torch.arange(rows) // 64] * 64 + torch.arange(rows) % 64
    TORCH.append(keys.flatten(0, 1).to(device), (store, ints(slots.flatten(), device)))
    queries, weights = vectors(len(lines), heads).bfloat16(), torch.randn(len(lines), heads)
    paged, tokens = PagedRows(store, ints(table, device), 4), tokens_at(lines, positions, device)
    found = kernels.scores(queries.to(device), weights.to(device), paged, tokens, 64 * pages).cpu()
    rounded_keys, rounded_queries = as_deepseek_rounds(keys), as_deepseek_rounds(queries)
    for token, (line, position) in enumerate(zip(lines, positions, strict=True)):
        seen = (position + 1) // 4
        products = (rounded_queries[token] @ rounded_keys[line, :seen].T).relu()
        error = (found[token, :seen] - weights[token].double() @ products).abs()
        assert (error <= 1e-5 * (weights[token].double().abs() @ products)).all()


@pytest.mark.parametrize("heads", [64, 5])
def test_scores_are_those_of_deepseeks_keys_and_queries(backend, heads):
    check_scores(*backend, heads, 300, [1, 1, 0, 0, 0], [1199, 4 * 257 + 2, 2, 259, -1])


@pytest.mark.gpu
def test_scores_of_a_batch_large_enough_for_the_longest_programs():
    positions = torch.randint(20_000, (256,)).tolist()
    check_scores(torch.device("cuda", 0), TRITON, 64, 5000, [0, 1] * 128, positions)
