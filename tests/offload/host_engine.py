"""Plays an engine that owns its pool: scattered blocks of random bytes, and a record of every row."""

import random
from contextlib import contextmanager
from itertools import accumulate

import torch
from msgspec import structs

from hisparse.offload.guest.orders import Orders
from hisparse.offload.guest.plan import GuestSettings, Plan
from hisparse.offload.guest.rows import GuestRows, Lengths
from tests.support import ints


class Blocks:
    def __init__(self, count):
        self.free, self._random = list(range(1, count)), random.Random(0)
        self._kept = {}

    def free_blocks(self):
        return len(self.free) + len(self._kept)

    def take(self, count):
        while len(self.free) < count:
            self.free.append(oldest := next(iter(self._kept)))
            self._kept.pop(oldest)(oldest)
        return [self.free.pop(self._random.randrange(len(self.free))) for _ in range(count)]

    def give_back(self, blocks):
        assert not set(blocks) & {*self.free, *self._kept}
        self.free += blocks

    def keep(self, blocks, reused):
        assert not set(blocks) & {*self.free, *self._kept}
        self._kept |= dict.fromkeys(blocks, reused)

    def reclaim(self, blocks):
        for block in blocks:
            del self._kept[block]


class HostEngine:
    """It has one ledger, and a `GuestRows` for each rank. They share a host pool, which the first writes."""

    def __init__(
        self, layout, device, kernels, tokens=2048, requests=4, queries=1, blocks=64, ranks=1, **keys
    ):
        host_gib = (requests * layout.pages(tokens) + 1) * layout.host_page_bytes / 2**30
        plan = Plan.of(
            layout, GuestSettings(host_gib, **{"offload": "always"} | keys), requests, tokens, queries
        )
        self.device, self.layers, self.geometry = device, list(layout.groups), plan.geometry
        self.block_bytes = layout.page_bytes + 147 * 576  # As in vLLM, a block is wider than a page.
        self.host = plan.host_rows(device)
        self.host.memory.tensor.fill_(255)
        self.ranks = [
            GuestRows(plan.geometry, self.host, 2 * tokens, device, rank == 0, graphs=True)
            for rank in range(ranks)
        ]
        for rows in self.ranks:
            rows.kernels = kernels.rows
            rows.bind_pool(torch.randint(256, (blocks, self.block_bytes), dtype=torch.uint8, device=device))
        self.rows, self.blocks = self.ranks[0], Blocks(blocks)
        self.ledger = plan.ledger(self.blocks, self.block_bytes)
        self.length, self.written, self._new = {}, {}, []
        self._lengths = torch.zeros((3, 2 * tokens + 1), dtype=torch.int32, device=device)

    def release(self, name):
        self.ledger.release(name)
        del self.length[name]

    def branch(self, name, parent, pages):
        """Admits a request that begins with another's first pages."""
        self.resume(name, self.ledger.requests[parent].host_pages[:pages], self.written[parent])

    def finish(self, name):
        """Ends a request as a prefix cache would. Returns what `resume` takes; the caller frees the pages."""
        pages = self.ledger.host.share(self.ledger.requests[name].host_pages[: self.length[name] // 256])
        self.release(name)
        return pages, self.written[name]

    def resume(self, name, host_pages, written):
        self.ledger.admit(name, len(host_pages) * 256, True, host_pages)
        self._new.append(name)
        self.length[name], self.written[name] = len(host_pages) * 256, written.clone()

    @contextmanager
    def spilling_all(self):
        structs.force_setattr(self.geometry.settings, "offload", "always")
        yield
        structs.force_setattr(self.geometry.settings, "offload", "auto")

    def take_all_blocks(self):
        """Spills all that can be, and scribbles on what it gets."""
        self.ledger.make_room(self.blocks.free_blocks() * self.block_bytes + self.ledger.spillable_bytes)
        taken = self.blocks.take(self.blocks.free_blocks())
        for rows in self.ranks:
            rows.pool[taken] = 165
        return taken

    def begin(self, counts, decodes):
        """Returns the step's new rows, [layers, tokens, bytes], and each token's request and position."""
        for name, count in counts.items():
            self._grow(name, count)
        orders = Orders.for_step(self.ledger, self.length, counts, self._new)
        self._new = []
        tokens = [(name, self.length[name] + n) for name, count in counts.items() for n in range(count)]
        new = torch.randint(256, (len(self.layers), len(tokens), 584), dtype=torch.uint8)
        for token, (name, position) in enumerate(tokens):
            self.length[name] = position + 1
            if position % 4 == 3:
                self.written[name][:, position // 4] = new[:, token]
        owners = [place for place, count in enumerate(counts.values()) for _ in range(count)]
        on_device = [0, *accumulate(counts.values())], [self.length[name] for name in counts], owners
        columns = zip(self._lengths, on_device, strict=True)
        self.lengths = Lengths(
            *(own[: len(values)].copy_(ints(values, self.device)) for own, values in columns)
        )
        for rows in self.ranks:
            with _never_waiting(self.device):
                rows.apply(orders.placement)
                rows.begin([*orders.members.values()], decodes, self.lengths)
        return new, tokens

    def prefill(self, name, count):
        """Writes a prompt's rows, and reads none."""
        for layer, new in zip(self.layers, self.begin({name: count}, 0)[0], strict=True):
            self.compress(self.rows, layer, new)
        self.rows.end()

    def compress(self, rows, layer, new):
        """Gives a rank a layer's new rows, one for each token."""
        rows.outbox.write(torch.arange(len(new), device=self.device), new.to(self.device)[:, None])
        rows.write(layer, len(new))

    def select(self, tokens):
        """Each token's newest row and others at random, [layers, tokens, k]."""
        k = self.geometry.layout.top_k
        selected = torch.full((len(self.layers), len(tokens), k), -1, dtype=torch.int32)
        for token, (_, position) in enumerate(tokens):
            if visible := (position + 1) // 4:
                scores = torch.rand(len(self.layers), visible)
                scores[:, -1] = 2
                selected[:, token, : min(visible, k)] = scores.topk(min(visible, k)).indices
        return selected

    def expected(self, place, tokens, selected):
        rows = [
            self.written[name][place, own.long()] for (name, _), own in zip(tokens, selected, strict=True)
        ]
        return torch.stack(rows) * (selected >= 0)[..., None]

    def is_exact(self, counts, decodes):
        """Runs a step as attention layers do, and says whether every token read the rows that it selected.

        The rank that writes to the host goes last, so the others cannot rely on it within a step.
        """
        new, tokens = self.begin(counts, decodes)
        starts, owners = self.lengths.first_token.tolist(), self.lengths.request_of_token
        selections, exact = self.select(tokens), True
        for rows in reversed(self.ranks):
            for place, (layer, selected) in enumerate(
                zip(self.layers, selections.to(self.device), strict=True)
            ):
                self.compress(rows, layer, new[place])
                found = []
                if decodes:
                    slots = rows.select(
                        rows.decodes(decodes, starts[decodes]), layer, selected[: starts[decodes]]
                    )
                    found.append(read_slots(rows.layers[layer].pages, slots))
                for run, store, table in rows.read_pages(layer, selected, slice(decodes, len(counts))):
                    part = slice(starts[run.start], starts[run.stop])
                    found.append(read(store.flashmla_view().squeeze(2), table, owners[part], selected[part]))
                exact &= torch.equal(torch.cat(found).cpu(), self.expected(place, tokens, selections[place]))
            rows.end()
        return exact

    def _grow(self, name, count):
        if name not in self.length:
            self.ledger.admit(name, count, True)
            shape = (len(self.layers), self.geometry.table_pages * 64, 584)
            self.length[name], self.written[name] = 0, torch.zeros(shape, dtype=torch.uint8)
        self.ledger.grow(self.ledger.requests[name], self.length[name] + count, True)


@contextmanager
def _never_waiting(device):
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def read(cache, table, request, rows):
    """Rows of `cache` [pages, 64, 584] as vLLM's kernels find them, with zeros for -1."""
    safe = rows.clamp_min(0).long()
    page, offset = table[request.long()[:, None], safe // 64].long()[..., None], (safe % 64)[..., None]
    byte = torch.arange(584, device=rows.device)
    place = torch.where(byte < 576, offset * 576 + byte, 64 * 576 + offset * 8 + byte - 576)
    return cache.flatten(1)[page, place] * (rows >= 0)[..., None]


def read_slots(store, slots):
    identity = torch.arange(len(store.pages), device=slots.device)[None]
    return read(store.flashmla_view().squeeze(2), identity, slots.new_zeros(len(slots)), slots)
