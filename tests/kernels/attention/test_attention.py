"""Attention, rotation and compression."""

import pytest
import torch

from hisparse.kernels import gpu
from hisparse.kernels.attention.compress import Pooling
from hisparse.kernels.attention.rope import Norm
from hisparse.kernels.attention.sparse import Window
from hisparse.kernels.backend import TORCH, TRITON
from hisparse.kernels.rows import codec
from hisparse.kernels.rows.paging import ListedRows, PagedRows
from tests.support import ROW_FORMATS, ints, poisoned_store, tokens_at


def filled_store(format, slots, page_rows, device):
    """A store with random rows at `slots` only, and the values that those rows decode to."""
    store = poisoned_store(format, max(slots) + 1, page_rows, device)
    TORCH.append(torch.randn(len(slots), format.elements).to(device), (store, ints(slots, device)))
    return store, dict(zip(slots, codec.gather(store, ints(slots, device)).cpu().double(), strict=True))


@pytest.mark.long_except("listed", "v4-dtype0", "3-5-paged")
@pytest.mark.parametrize("history", ["none", "listed", "paged"])
@pytest.mark.parametrize(
    ("name", "dtype", "heads", "copies"),
    [
        ("v4", torch.bfloat16, 64, 1),
        ("v3.2", torch.bfloat16, 4, 1),
        ("bfloat16", torch.bfloat16, 20, 1),
        ("float32", torch.float32, 4, 1),
        ("small-v4", torch.float32, 3, 5),
        ("small-v4", torch.bfloat16, 3, 34),  # A whole wave of programs, and a few more.
    ],
)
def test_attention_equals_its_twin_and_a_dense_softmax(triton_device, name, dtype, heads, copies, history):
    device, format = triton_device, ROW_FORMATS[name]
    copies = copies if device.type == "cuda" else min(copies, 5)  # The interpreter's waves are short.
    positions, bases = [0, 30, 700, -1], [0, 48, 96, 0]
    seen = [
        [base + p % 48 for p in range(max(end - 39, 0), end + 1)]
        for end, base in zip(positions, bases, strict=True)
    ]
    ring, ring_rows = filled_store(format, [slot for slots in seen for slot in slots], 48, device)
    table = torch.randperm(50)
    lists = [[int(table[row // 2]) * 2 + row % 2 for row in range((end + 1) // 8)] for end in positions]
    store, rows = filled_store(format, lists[2], 2, device)
    slots = torch.tensor([(listed + [-1] * 90)[:90] for listed in lists])[:, torch.randperm(90)]
    source = {
        "none": None,
        "listed": ListedRows(store, ints(slots.repeat(copies, 1), device)),
        "paged": PagedRows(store, ints(torch.stack([table * 0 - 1, table]), device), 8),
    }[history]
    queries, sinks = (torch.randn(4, heads, format.elements) * 2).to(dtype), torch.randn(heads) * 3
    sinks[:2] = torch.tensor([-torch.inf, 200])
    tokens = tokens_at([1] * 4 * copies, positions * copies, device)
    window = Window(ring, ints(bases * copies, device), 48, 40)
    arguments = (queries.repeat(copies, 1, 1).to(device), sinks.to(device), tokens, window, source)
    found, twin = (kernels.attention(*arguments).cpu().double() for kernels in (TRITON, TORCH))

    exact = torch.zeros(4, heads, format.elements, dtype=torch.float64)
    for token in range(3):
        keys = torch.stack([ring_rows[s] for s in seen[token]] + [rows[s] for s in lists[token] if source])
        weights = (queries[token].double() @ keys.T / format.elements**0.5).exp()
        exact[token] = weights @ keys / (weights.sum(1) + sinks.double().exp())[:, None]
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(found, twin, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(found, exact.repeat(copies, 1, 1), rtol=tolerance, atol=tolerance)


@pytest.mark.long
@pytest.mark.parametrize(("name", "heads", "history"), [("v4", 64, "listed"), ("bfloat16", 40, "paged")])
def test_attention_is_right_in_the_tiles_of_other_gpus(triton_device, monkeypatch, name, heads, history):
    monkeypatch.setattr(gpu, "describe", lambda tensor: gpu.Gpu(10, 16))
    test_attention_equals_its_twin_and_a_dense_softmax(triton_device, name, torch.bfloat16, heads, 1, history)


def rope_table(positions, pairs, device):
    angles = torch.rand(positions, pairs) * 6
    return torch.stack([angles.cos(), angles.sin()], -1).to(device)


@pytest.mark.parametrize(("heads", "elements", "pairs"), [(11, 512, 32), (1, 40, 4), (2, 16, 8)])
@pytest.mark.parametrize("mode", ["plain", "inverse", "norm", "weighted"])
def test_rope_equals_its_twin_and_a_complex_product(triton_device, heads, elements, pairs, mode):
    device = triton_device
    vectors = torch.randn(3, 2, heads, elements).to(device)[:, 0]
    table, weight = rope_table(50, pairs, device), torch.randn(elements).to(device)
    norm = {"norm": Norm(0.1), "weighted": Norm(0.1, weight)}.get(mode)
    expected = vectors.clone()
    if norm:
        expected = torch.nn.functional.rms_norm(vectors, (elements,), norm.weight, 0.1)
    turns = torch.view_as_complex(table[[49, 7, 0]])[:, None]
    torch.view_as_complex(expected.view(3, heads, -1, 2))[..., -pairs:] *= (
        turns.conj() if mode == "inverse" else turns
    )
    for kernels in (TRITON, TORCH):
        if mode == "inverse":
            kernels.unrotate(found := vectors.contiguous(), ints([49, 7, -1], device), table)
        else:
            found = kernels.rope(vectors, ints([49, 7, -1], device), table, norm)
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("ratio", "groups", "elements"), [(4, 2, 512), (4, 2, 24), (128, 1, 40)])
def test_compression_equals_its_twin_across_uneven_chunks(triton_device, ratio, groups, elements):
    """The twin is checked against transformers in test_attention_layer.py."""
    device, width, ring = triton_device, groups * elements, groups * ratio + 8
    norm = Norm(1e-6, torch.randn(elements).to(device))
    pooling = Pooling(torch.randn(ratio, width).to(device), norm, rope_table(600, 4, device))
    rings, twin_rings = (torch.full((3, ring, 2 * width), torch.nan, device=device) for _ in range(2))
    starts, closed = [0, 0], 0
    for counts in ([3, ring + 5], [1, 1], [ratio - 1, 2], [ratio + 2, ratio - 3]):
        entries = [(2 * r, starts[r] + i, starts[r]) for r in (0, 1) for i in range(counts[r])] + [(0, -1, 0)]
        lines, positions, firsts = zip(*entries, strict=True)
        tokens, projected = (
            tokens_at(lines, positions, device, firsts),
            torch.randn(len(lines), 2 * width).to(device),
        )
        closing = (tokens.position >= 0) & (tokens.position % ratio == ratio - 1)
        found = TRITON.compress(projected, rings, tokens, pooling)[closing]
        torch.testing.assert_close(found, TORCH.compress(projected, twin_rings, tokens, pooling)[closing])
        torch.testing.assert_close(rings, twin_rings, rtol=0, atol=0, equal_nan=True)
        starts, closed = (
            [start + count for start, count in zip(starts, counts, strict=True)],
            closed + len(found),
        )
    assert closed >= 4


@pytest.mark.parametrize(("ratio", "elements"), [(24, 24), pytest.param(128, 512, marks=pytest.mark.gpu)])
def test_folded_groups_are_the_whole_softmax_whatever_is_chunked_or_taken_back(backend, ratio, elements):
    (device, kernels), length = backend, 2 * ratio
    projected, bias = torch.randn(length, 2 * elements), torch.randn(ratio, elements)
    projected[:, elements] *= 200  # Gates whose weights would overflow.
    norm, angles = Norm(1e-6, torch.ones(elements).to(device)), torch.tensor([1.0, 0]).repeat(length, 4, 1)
    pooling = Pooling(bias.to(device), norm, angles.to(device))

    def rows(steps):
        """Each step is the tokens that it keeps, and further ones that are taken back."""
        rings, start, found = torch.full((2, 17, 2 * elements), torch.nan, device=device), 0, []
        for kept, wrong in steps:
            positions = [*range(start, start + kept + wrong), -1]
            tokens = tokens_at([1] * len(positions), positions, device, [start] * len(positions))
            given = torch.cat([projected[start : start + kept], torch.randn(wrong + 1, 2 * elements)])
            found.append(kernels.compress(given.to(device), rings, tokens, pooling)[:kept])
            start += kept
        assert rings[0].isnan().all()
        return torch.cat(found)[ratio - 1 :: ratio].cpu()

    values, gates = projected.double().view(2, ratio, -1).chunk(2, -1)
    exact = (values * (gates + bias).softmax(1)).sum(1)
    whole = rows([(length, 0)])
    exact /= (exact.square().mean(1, keepdim=True) + 1e-6).sqrt()
    torch.testing.assert_close(whole.double(), exact, rtol=0, atol=1e-4)
    pieces = rows([(7, 8), (1, 0), (ratio - 9, 8), (1, 0), (3, 0), (ratio - 4, 0), (1, 0)])
    torch.testing.assert_close(pieces, whole, rtol=0, atol=1e-6 * (kernels is TORCH))
