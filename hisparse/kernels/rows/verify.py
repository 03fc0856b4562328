"""Compares a sample of the selected rows, as attention will read them, with their copies on the host.

The host's row is found from the row's number alone, so a wrong slot shows as well as wrong bytes. Each token
takes the next `samples` places of its selection in turn. This step's own rows may not be written yet, and
are left out.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.codec import gather, load_rows
from hisparse.kernels.rows.paging import ListedRows, PagedRows, load_slots, translate
from hisparse.kernels.rows.store import StoreArgument
from hisparse.units import ceil_div

VERDICTS = ("checked", "wrong", "wrong since admission")
_ROWS = 4  # Of a program.


@triton.jit(do_not_specialize=["table_pages", "samples"])
def _verify_kernel(
    rows: tl.tensor,
    tokens: Tokens,
    device: StoreArgument,
    slots: tl.tensor,
    host: StoreArgument,
    table: tl.tensor,
    verdicts: tl.tensor,
    table_pages: int,
    samples: int,
    K: tl.constexpr,
    RATIO: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, sample = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    line, position = tl.load(tokens.line + token).to(tl.int64), tl.load(tokens.position + token)
    entry = token * K + (tl.maximum(position, 0) % K * samples + sample) % K
    row = tl.load(rows + entry, sample < samples, -1)
    earlier = (row >= 0) & (row < tl.load(tokens.start + token) // RATIO)
    host_slot = load_slots(table + line * table_pages, row, earlier, device.page_rows)
    found = load_rows(device, tl.load(slots + entry, host_slot >= 0, -1), tl.float32)
    copy = load_rows(host, host_slot, tl.float32)
    differs = found.to(tl.int32, bitcast=True) != copy.to(tl.int32, bitcast=True)
    checked, wrong = tl.sum((host_slot >= 0).to(tl.int32)), tl.sum(tl.max(differs.to(tl.int32), 1))
    kind = tl.arange(0, 4)
    counts = tl.where(kind == 0, checked, wrong).to(tl.int64)
    tl.atomic_add(verdicts + line * 3 + kind, counts, (kind < 3) & (counts > 0), sem="relaxed")


def verify_triton(
    rows: Tensor, tokens: Tokens, found: ListedRows, host: PagedRows, samples: int, verdicts: Tensor
) -> None:
    """`found` is where int32 `rows` [tokens, k] lie, both contiguous. `verdicts` is [lines, VERDICTS]."""
    _verify_kernel[len(rows), ceil_div(samples, _ROWS)](
        rows,
        tokens,
        found.store.argument,
        found.slots,
        host.store.argument,
        host.table,
        verdicts,
        host.table.shape[1],
        samples,
        K=rows.shape[1],
        RATIO=host.ratio,
        ROWS=_ROWS,
    )


def verify_torch(
    rows: Tensor, tokens: Tokens, found: ListedRows, host: PagedRows, samples: int, verdicts: Tensor
) -> None:
    first = tokens.position.clamp_min(0).long()[:, None] * samples
    place = (first + torch.arange(samples, device=rows.device)) % rows.shape[1]
    row = rows.gather(1, place)
    row = row.masked_fill(row >= (tokens.start // host.ratio)[:, None], -1)
    host_slot = translate(host.table, tokens.line, row, found.store.page_rows)
    seen = gather(found.store, found.slots.gather(1, place).masked_fill(host_slot < 0, -1))
    copy = gather(host.store, host_slot.to(host.store.pages.device)).to(seen.device)
    wrong = (seen.view(torch.int32) != copy.view(torch.int32)).any(2).sum(1)
    verdicts.index_add_(0, tokens.line, torch.stack([(host_slot >= 0).sum(1), wrong, wrong], 1))
