"""The kernels that prepare a step, against plain loops."""

import random
from itertools import accumulate

import pytest

from hisparse.kernels.rows.batch import Lengths, Segments, Tokens
from hisparse.kernels.rows.hot import PageTables, ResolveMode
from hisparse.kernels.rows.slots import NewRows
from hisparse.kernels.rows.sources import Staging
from tests.support import ints, tokens_at


@pytest.mark.parametrize("most", [4, 300])
def test_a_step_is_described_by_request_and_by_token(backend, most):
    device, kernels = backend
    lines, starts, counts, held = [5, 0, 2], [900, 41, 256], [1, 3, 270], [0, 40, 300]
    firsts, owners = [0, *accumulate(counts)], [n for n, count in enumerate(counts) for _ in range(count)]
    ends = [start + count for start, count in zip(starts, counts, strict=True)]
    lengths = Lengths(*(ints([*values, 77], device) for values in (firsts, ends, owners)))
    by_request, by_token = ints([[-7] * 304] * 4, device), ints([[-7] * 280] * 3, device)
    members = ints([*zip(lines, held, strict=True)], device)
    kernels.describe(lengths, members, 274, Segments(*by_request[:, :most]), Tokens(*by_token))

    real = [*map(list, zip(lines, firsts, counts, starts, strict=False))]
    assert by_request.T.tolist() == real + [[0, 274, 0, 0]] * (most - 3) + [[-7] * 4] * (304 - most)
    assert by_token.T.tolist() == [
        [5, 900, 900],
        *([0, position, 41] for position in range(41, 44)),
        *([2, position, 300] for position in range(256, 526)),
        *[[-7] * 3] * 6,
    ]


def test_a_token_whose_row_is_held_already_makes_none(backend):
    device, kernels = backend
    out, table = NewRows(*ints([[7] * 3] * 2, device), ints([[7] * 3], device)), ints([[2]], device)
    kernels.new_slots(tokens_at([0] * 3, [3, 7, 11], device, starts=[7] * 3), table, table, 4, out)
    assert out.numbers.tolist() == [-1, 1, 2] and out.host.tolist() == [-1, 129, 130]


@pytest.mark.parametrize("from_step", [False, True])
@pytest.mark.parametrize("k", [16, 24])
def test_each_staged_row_has_one_source(backend, from_step, k):
    """After a decode come a prompt with rows by position, and one with rows for each token."""
    device, kernels = backend
    resident, host = [[7, -1, -1], [-1, -1, -1], [3, 30_000_000, -1]], [[4, 5, 6], [8, 2, -1], [9, 1, 0]]
    batch = [(1, 50, 50, 0, 1), *((0, position, 500, 0, 1) for position in range(500, 530))]
    batch += [(2, 700 + n, 700, 192 + n * k, 0) for n in range(9)]
    size, draw = 192 + 9 * k, random.Random(0).sample
    rows = [[-1, position // 4, position // 4 - 1, *draw(range(190), k - 3)] for _, position, *_ in batch[1:]]
    *tokens, base, by_position = (ints(column, device) for column in zip(*batch, strict=True))
    tables = PageTables(None, ints(resident, device), ints(host, device), None, None)
    slots, found = kernels.find_sources(
        *(ints(rows, device), 1, Tokens(*tokens), Staging(base, by_position), size),
        *(tables, ResolveMode(4, 1, True, True), from_step),
    )

    wanted_slots, wanted = [[-1] * k for _ in rows], [[-1] * size for _ in range(3)]
    for number, (line, position, start, first, shares) in enumerate(batch[1:]):
        for column, row in enumerate(rows[number]):
            if 0 <= 4 * row + 3 <= position:
                slot = wanted_slots[number][column] = first + (row if shares else column)
                if (page := resident[line][row // 64]) >= 0:
                    wanted[0][slot] = page * 64 + row % 64
                elif from_step and 4 * row + 3 >= start:
                    wanted[2][slot] = [token[:2] for token in batch].index((line, 4 * row + 3))
                else:
                    wanted[1][slot] = host[line][row // 64] * 64 + row % 64
    assert [max(column) >= 0 for column in wanted] == [True, True, from_step]
    assert slots.tolist() == wanted_slots and [column.tolist() for column in found] == wanted
