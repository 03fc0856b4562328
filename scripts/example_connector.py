"""A toy engine with a connector: one layer, one request, and a GPU pool too small for its history."""

import torch

from hisparse import load_layout
from hisparse.offload.guest import GuestRows, GuestSettings, Lengths, Orders, Plan

LAYER, CHUNK, PROMPT, REPLY, BLOCKS = 2, 2048, 16384, 8, 32
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
layout = load_layout("deepseek-v4-flash").only([LAYER])


class Blocks:
    """The engine's allocator."""

    def __init__(self) -> None:
        self.free = list(range(BLOCKS))

    def free_blocks(self) -> int:
        return len(self.free)

    def take(self, count: int) -> list[int]:
        return [self.free.pop() for _ in range(count)]

    def give_back(self, blocks: list[int]) -> None:
        self.free += blocks


plan = Plan.of(layout, GuestSettings(host_pool_gib=0.01), requests=1, tokens=PROMPT + REPLY, queries=1)
ledger = plan.ledger(Blocks(), layout.page_bytes)  # In the scheduler.
rows = GuestRows(plan.geometry, plan.host_rows(device), CHUNK, device)  # On each rank.
rows.bind_pool(torch.empty((BLOCKS, layout.page_bytes), dtype=torch.uint8, device=device))
# In place of a model: a packed row for each token. Those of the tokens that close a group of four are kept.
packed = torch.randint(256, (PROMPT + REPLY, 1, layout.row_format.row_bytes), device=device).byte()


def ints(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def schedule(start: int, count: int) -> Orders:
    """The checks raise CapacityError when a pool is full. An engine would then wait, or preempt."""
    if request := ledger.requests.get("a"):
        ledger.check_growth(request, start + count)
        ledger.grow(request, start + count, offloaded=True)
    else:
        ledger.check_new(count)
        ledger.admit("a", count, offloaded=True)
    return Orders.for_step(ledger, {"a": start}, {"a": count}, new=[])


def forward(orders: Orders, start: int, count: int) -> None:
    decodes, end = int(count == 1), start + count
    rows.apply(orders.placement)
    rows.begin([orders.members["a"]], decodes, Lengths(ints(0, count), ints(end), ints(0).expand(count)))

    rows.outbox.write(torch.arange(count, device=device), packed[start:end])  # The compressor's part.
    rows.write(LAYER, count)
    top_k = torch.full((count, layout.top_k), -1, dtype=torch.int32, device=device)  # The indexer's part.
    top_k[-1] = wanted = torch.randperm(end // 4, device=device)[: layout.top_k]

    if decodes:
        store, slots = rows.layers[LAYER].pages, rows.select(rows.decodes(1, 1), LAYER, top_k)[0]
        assert torch.equal(store.read(slots), packed[4 * wanted + 3])  # An attention kernel's part.
    for _, store, table in rows.read_pages(LAYER, top_k, prompts=slice(decodes, 1)):
        assert torch.equal(store.read(table[0, wanted // 64] * 64 + wanted % 64), packed[4 * wanted + 3])
    rows.end()


position = 0
for tokens in [CHUNK] * (PROMPT // CHUNK) + [1] * REPLY:
    forward(schedule(position, tokens), position, tokens)
    position += tokens
print(f"{layout.pages(position)} pages of history in a pool of {BLOCKS} blocks; every row was right")
ledger.release("a")
