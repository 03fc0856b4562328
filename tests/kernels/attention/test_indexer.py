"""Indexer scores and top-k."""

import math

import pytest
import torch

from hisparse.kernels.backend import TORCH, TRITON
from hisparse.kernels.rows.paging import PagedRows
from hisparse.layout import formats
from tests.support import ints, poisoned_store, tokens_at

KEY_FORMATS = {
    "fp8": (formats.key_fp8(), 64, 0.08),
    "small-fp8": (formats.key_fp8(16), 5, 0.15),
    "bfloat16": (formats.plain(128, 2), 32, 0.01),
    "float32": (formats.plain(128, 4), 64, 1e-5),
}


@pytest.mark.parametrize(("format", "heads", "rounding"), KEY_FORMATS.values(), ids=KEY_FORMATS)
def test_scores_equal_their_twin_and_the_formula(triton_device, format, heads, rounding):
    device, rows = triton_device, 300
    keys, table = torch.randn(2, rows, format.elements), torch.randperm(10).view(2, 5)
    store = poisoned_store(format, 640, 64, device)
    slots = table[:, torch.arange(rows) // 64] * 64 + torch.arange(rows) % 64
    TORCH.append(keys.flatten(0, 1).to(device), (store, ints(slots.flatten(), device)))
    lines, positions = [1, 1, 0, 0, 0], [4 * rows - 1, 4 * 257 + 2, 2, 259, -1]
    queries, weights = torch.randn(5, heads, format.elements), torch.randn(5, heads)
    arguments = (PagedRows(store, ints(table, device), 4), tokens_at(lines, positions, device), 320)
    found, twin = (
        k.scores(queries.to(device), weights.to(device), *arguments).cpu() for k in (TRITON, TORCH)
    )
    for token in (0, 1, 3):
        seen = (positions[token] + 1) // 4
        exact = (
            weights[token].double() @ (queries[token].double() @ keys[lines[token], :seen].double().T).relu()
        )
        # Hopper sums e4m3 products with fewer bits than float32 has.
        assert (found[token, :seen] - twin[token, :seen]).norm() <= (
            1e-3 if format.fp8_elements else 1e-5
        ) * exact.norm()
        assert (found[token, :seen] - exact).norm() <= rounding * exact.norm()


def special_values(width):
    values = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1e-42, -1e-42, 1.0])
    return values[torch.multinomial(torch.tensor([5, 5, 0.1, 30, 30, 0.1, 1, 0.1]), width, replacement=True)]


SCORES = {
    "random": lambda width: torch.randn(width),
    "negative": lambda width: -torch.rand(width) - 1,
    "few values": lambda width: torch.randint(3, (width,)).float(),
    "all equal": lambda width: torch.zeros(width),
    "ascending": lambda width: torch.arange(width).float(),
    "one hot lane": lambda width: torch.randn(width) + 9 * (torch.arange(width) % 4096 < 2),
    "special values": special_values,
}


@pytest.mark.long_except("torch", "-5-3", "-512-", "-2048-")
@pytest.mark.parametrize("draw", SCORES.values(), ids=SCORES)
@pytest.mark.parametrize(("k", "width"), [(5, 3), (13, 9000), (512, 9000), (2048, 5000)])
def test_top_k_takes_the_best_rows_and_the_lowest_of_equals(backend, draw, k, width):
    device, kernels = backend
    lengths = [min(length, width) for length in (width, k + 1, k, k - 1, 0)]
    scores = torch.stack([draw(width) for _ in lengths])
    expected = []
    for row, length in zip(scores, lengths, strict=True):
        values = [-math.inf if math.isnan(value) else value for value in row[:length].tolist()]
        best = sorted(sorted(range(length), key=lambda index: (-values[index], index))[:k])
        expected.append(best + [-1] * (k - len(best)))
        row[length:] = math.inf
    tokens = tokens_at([0, 1, 0, 1, 0], [4 * length + 2 if length else -1 for length in lengths], device)
    assert kernels.top_k(scores.to(device), tokens, 4, k).tolist() == expected


def test_top_k_translates_through_a_page_table(backend):
    device, kernels = backend
    scores = torch.zeros(2, 200)
    scores[0, [3, 70, 130, 199]] = 1
    table = ints([[9, 9, 9, 9], [7, 2, -1, 30_000_000]], device)
    found = kernels.top_k(scores.to(device), tokens_at([1, 1], [199, 1], device), 1, 4, table)
    assert found.tolist() == [[7 * 64 + 3, 2 * 64 + 6, -1, 30_000_000 * 64 + 7], [448, 449, -1, -1]]
