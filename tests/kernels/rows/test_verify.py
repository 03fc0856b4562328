import pytest
import torch

from hisparse.kernels.backend import TORCH, TRITON
from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.paging import ListedRows, PagedRows
from tests.support import ROW_FORMATS, host_store, ints, poisoned_store


@pytest.mark.long_except("wrong0-v4", "wrong1-small")
@pytest.mark.parametrize("name", ["v4", "v3.2", "bfloat16", "small-v3.2"])
@pytest.mark.parametrize(
    ("samples", "checked", "wrong"), [(7, [5, 0, 4], [1, 0, 2]), (2, [2, 0, 2], [0, 0, 1])]
)
def test_verify_counts_the_damaged_rows_of_its_sample_as_its_twin_does(
    triton_device, name, samples, checked, wrong
):
    format, device = ROW_FORMATS[name], triton_device
    (host, _memory), pages = host_store(format, 128, device), poisoned_store(format, 128, 64, device)
    numbers = ints(range(128), device)
    TRITON.append(torch.randn(128, format.elements, device=device), (pages, 127 - numbers), (host, numbers))
    # Line 0 lacks a second host page. Its row 75 and line 2's row 70 are not visible, and a token is padding.
    table = ints([[1, -1], [-1, -1], [1, 0]], device)
    rows = ints([[3, 9, -1, 75, 20, 21, 63], [0, 64, 69, 70, -1, -1, 5], [1] * 7], device)
    slots = 127 - (rows + 64) % 128
    slots[0, 6], slots[1, 1] = slots[0, 5], -1
    damaged = pages.read(slots[1, 6:])
    damaged[0, 0, 2] ^= 16
    pages.write(slots[1, 6:], damaged)
    tokens = Tokens(*(ints(column, device) for column in ([0, 2, 0], [280, 280, -1], [280, 280, 0])))
    for kernels in (TRITON, TORCH):
        verdicts = torch.zeros((3, 3), dtype=torch.int64, device=device)
        kernels.verify(rows, tokens, ListedRows(pages, slots), PagedRows(host, table, 4), samples, verdicts)
        assert verdicts.T.tolist() == [checked, wrong, wrong]
