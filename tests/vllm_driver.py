"""Plays vLLM's part for the hook: scattered blocks of a poisoned pool, and a record of every row."""

import random
import time
from contextlib import contextmanager
from itertools import accumulate

import torch
from hisparse_vllm.hook import Batch, Hook
from hisparse_vllm.tables import Growth

from hisparse.kernels.backend import TORCH
from hisparse.memory.pinned import HostMemory
from hisparse.units import ceil_div
from hisparse_vllm.plan import Plan
from hisparse_vllm.settings import Settings
from tests.support import ints

BLOCK_BYTES = 6 * 37_440  # V4-Flash's, once regrouped.


def _copy_but_never_fetch(source, target, source_slots, target_slots, counts=None, **options):
    if counts is None:
        TORCH.copy_rows(source, target, source_slots, target_slots)


WITHOUT_FETCH = TORCH._replace(copy_rows=_copy_but_never_fetch)


class Driver:
    def __init__(
        self, layout, device, kernels, tokens=2048, requests=4, queries=1, blocks=64, file=None, **settings
    ):
        host_gib = (requests * layout.pages(tokens) + 1) * layout.host_page_bytes / 2**30
        self.plan = Plan.of(layout, Settings(host_gib, **settings), requests, tokens, 2 * tokens, queries)
        self.device, self.layers, self.k = device, range(len(self.plan.layers)), layout.top_k
        self.hook = Hook(self.plan, HostMemory(self.plan.host_bytes, device, file=file), device, kernels)
        self.hook.host.fill_(255)
        self.hook.bind(torch.randint(256, (blocks, BLOCK_BYTES), dtype=torch.uint8, device=device))
        self._random = random.Random(0)
        self._blocks, self._host_pages = list(range(1, blocks)), list(range(self.plan.host_pages))
        self.length, self.rows, self.held, self._gone = {}, {}, {}, set()

    def release(self, request):
        held = self.held.pop(request)
        self._host_pages += held.host_pages
        self._blocks += held.extra_blocks
        self._gone.add(request)
        del self.length[request]

    def begin(self, counts, decodes):
        """Returns the step's new rows, [layers, tokens, bytes], and each token's request and position."""
        grown = {name: self._grow(name, count) for name, count in counts.items()}
        tokens = [(name, self.length[name] + n) for name, count in counts.items() for n in range(count)]
        new = torch.randint(256, (len(self.layers), len(tokens), 584), dtype=torch.uint8)
        for token, (name, position) in enumerate(tokens):
            self.length[name] = position + 1
            if position % 4 == 3:
                self.rows[name][:, position // 4] = new[:, token]
        owners = [place for place, count in enumerate(counts.values()) for _ in range(count)]
        on_device = [0, *accumulate(counts.values())], [self.length[name] for name in counts], owners
        self.batch = Batch([*counts], [*counts.values()], decodes, *(ints(v, self.device) for v in on_device))
        with _never_waiting(self.device):
            self.hook.update(self._gone, grown)
            self.hook.begin(self.batch)
        self._gone = set()
        return new, tokens

    def compress(self, rows):
        """Writes a layer's rows where the hook asks. Others go to the last slot, which no step reaches."""
        slots = self.hook.outbox_slots[: len(rows)]
        self.hook.outbox.write(torch.where(slots >= 0, slots, self.hook.outbox.rows - 1), rows[:, None])

    def select(self, tokens):
        """Each token's newest row and others at random, [layers, tokens, k]."""
        selected = torch.full((len(self.layers), len(tokens), self.k), -1, dtype=torch.int32)
        for token, (_, position) in enumerate(tokens):
            if visible := (position + 1) // 4:
                scores = torch.rand(len(self.layers), visible)
                scores[:, -1] = 2
                selected[:, token, : min(visible, self.k)] = scores.topk(min(visible, self.k)).indices
        return selected

    def expected(self, layer, tokens, selected):
        rows = [self.rows[name][layer, own.long()] for (name, _), own in zip(tokens, selected, strict=True)]
        return torch.stack(rows) * (selected >= 0)[..., None]

    def _grow(self, name, count):
        if name not in self.held:
            self.held[name], self.length[name] = Growth([], []), 0
            shape = (len(self.layers), self.plan.geometry.table_pages * 64, 584)
            self.rows[name] = torch.zeros(shape, dtype=torch.uint8)
        held, pages = self.held[name], ceil_div(self.length[name] + count, 256)
        wanted = pages, self.plan.extra_blocks(pages, BLOCK_BYTES)
        growth = Growth([], [])
        for free, own, new, total in zip((self._host_pages, self._blocks), held, growth, wanted, strict=True):
            new += [free.pop(self._random.randrange(len(free))) for _ in range(total - len(own))]
            own += new
        return growth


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


def eventually(get, seconds=120):
    """The first true value of `get`."""
    deadline = time.monotonic() + seconds
    while not (value := get()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value
