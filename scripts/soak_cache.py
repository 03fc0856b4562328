"""Checks every row that a cache gathers while three times as many requests want to run as it can admit.

Requests start from nothing or from a shared prefix, prefill, decode by graph replay, take back drafts, are
preempted and resumed, and end, while their pages spill and come back. Prints its figures as JSON, and
exits with 1 if a row was wrong, memory grew or leaked, or the time ran out.
"""

import itertools
import json
import random
import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import Annotated

import torch
import typer
from torch import Tensor

from hisparse import CacheSettings, CapacityError, KVManager, Layout, Snapshot, Step, load_layout
from hisparse.cache.sizing import Sizing
from hisparse.engine.graphs import GraphRunner
from hisparse.memory.headroom import process_bytes
from hisparse.units import MIB

OVERLOAD = 3
TEXTS = 1 << 12  # Far more than are alive at once.
NEWEST = 4  # Every token selects the latest rows, which decode itself wrote.
STRIDE = 1_000_003  # A prime, so that its multiples are distinct rows.
LAST_CHUNK = 7  # Of a prompt. It joins the others' step, and so reads through staging.
GROWTH_BYTES = 64 * MIB


@dataclass(eq=False)
class Request:
    """Its rows before `shared_rows` are those of text 0, the common prefix."""

    text: int
    shared_rows: int
    prompt: int
    end: int
    drift: int  # Rows by which its selection moves at each step.
    snapshot: Snapshot | None = None


class Oracle:
    """Rows are a function of (text, layer, row): small integers, which are exact in any format."""

    def __init__(self, cache: KVManager) -> None:
        self._cache, layout = cache, cache.layout
        self._by_text, self._by_layer, self._by_row = (
            torch.randint(31, (count, layout.row_format.elements), dtype=torch.int8, device=cache.device)
            for count in (TEXTS, layout.layers[-1].index + 1, cache.settings.max_tokens)
        )

    def values(self, text: Tensor | int, layer: int, row: Tensor) -> Tensor:
        return (self._by_text[text] + self._by_layer[layer] + self._by_row[row]) % 31 - 15

    def prefill(self, request: Request, tokens: int) -> None:
        step = self._cache.begin_step({request: tokens})
        row = step.positions // self._cache.layout.ratio
        for layer in itertools.chain(*self._cache.layout.groups.values()):
            self._cache.layer(layer).append(step, self.values(request.text, layer, row).bfloat16())

    def step(self, fields: Tensor, step: Step) -> Tensor:
        """Appends, selects and gathers in every layer. Counts the rows checked, and the wrong ones."""
        layout, counts = self._cache.layout, fields.new_zeros(2)
        text, new_text, shared_rows, old_rows, drift = fields[:, :, None].unbind(1)
        position, column = step.positions[:, None], torch.arange(layout.top_k, device=fields.device)
        visible = (position + 1) // layout.ratio
        for group, layers in layout.groups.items():
            rows = (position * drift + column + group) * STRIDE % old_rows
            rows = torch.where(column < NEWEST, visible - 1 - column, rows).masked_fill(position < 0, -1)
            owner = torch.where(rows == position // layout.ratio, new_text, text * (rows >= shared_rows))
            for layer in layers:
                caches = self._cache.layer(layer)
                caches.append(step, self.values(new_text, layer, position // layout.ratio)[:, 0].bfloat16())
                if layer == group:
                    selection = caches.select(step, rows.int())
                expected = self.values(owner, layer, rows) * (rows >= 0)[..., None]
                counts += torch.stack([rows >= 0, (caches.gather(selection) != expected).any(2)]).sum((1, 2))
        return counts


class Traffic:
    """The requests, which take turns in the cache."""

    def __init__(self, cache: KVManager, reply: int) -> None:
        self._cache, self._reply, self._random = cache, reply, random.Random(0)
        self._oracle, self._texts = Oracle(cache), itertools.cycle(range(2, TEXTS))
        self._runner = GraphRunner(self._oracle.step)
        self._running: list[Request] = []
        self.events: Counter[str] = Counter()
        prefix = Request(0, 0, 0, cache.settings.max_tokens // 4 + 5, 0)  # It ends inside a page.
        cache.admit(prefix, prefix.end)
        self._oracle.prefill(prefix, prefix.end)
        self._prefix = cache.save(prefix)
        cache.release(prefix)
        self._waiting = deque(self._arrive() for _ in range(OVERLOAD * cache.settings.max_requests))

    def step(self) -> tuple[int, int]:
        cache, chance = self._cache, self._random.random
        if self._running and chance() < 0.2:
            self._preempt(self._random.choice(self._running))
        while chance() < 0.1 or not self._running:  # Arrivals come in bursts, so that room is freed between.
            while self._admit_next():
                pass
        counts = {request: max(request.prompt - cache.length(request), 1) for request in self._running}
        drafts = [request for request, count in counts.items() if count == 1 and chance() < 0.1]
        step = cache.begin_step(counts, cache.settings.max_requests)
        fields = [
            (r.text, 1 if r in drafts else r.text, r.shared_rows, self._old_rows(r), r.drift)
            for r, count in counts.items()
            for _ in range(count)
        ]
        fields += [(0, 0, 0, 1, 0)] * (step.shape.tokens - len(fields))
        checked, wrong = self._runner(torch.tensor(fields, device=cache.device), step).tolist()
        for request in drafts:
            cache.rollback(request, 1)
        for request in [request for request in self._running if cache.length(request) == request.end]:
            self._leave(request, self._arrive())
            self.events["finished"] += 1
        self.events.update({"decode_steps" if step.is_decode else "mixed_steps": 1, "drafts": len(drafts)})
        self.events["steps_with_borrowed_banks"] += cache.ledger.residency.banks.lent > 0
        return checked, wrong

    def close(self) -> None:
        for request in self._running:
            self._cache.release(request)
        for snapshot in filter(None, [self._prefix, *(request.snapshot for request in self._waiting)]):
            self._cache.drop(snapshot)

    def _arrive(self) -> Request:
        most, draw, k = self._cache.settings.max_tokens - self._reply, self._random, self._cache.layout.top_k
        shared_rows = draw.choice([0, self._prefix.tokens // self._cache.layout.ratio])
        prompt, drift = draw.randint(most // 2, most), draw.choice([k // 16, k // 8, k // 8, k])
        return Request(next(self._texts), shared_rows, prompt, prompt + draw.randint(1, self._reply), drift)

    def _old_rows(self, request: Request) -> int:
        return (request.prompt - LAST_CHUNK) // self._cache.layout.ratio - NEWEST

    def _admit_next(self) -> bool:
        cache, request = self._cache, self._waiting[0]
        try:
            cache.admit(
                request, request.end, request.snapshot or (self._prefix if request.shared_rows else None)
            )
        except CapacityError:
            if not self._running:
                raise
            return False
        if request.snapshot:
            cache.drop(request.snapshot)
            request.snapshot = None
        else:
            self._oracle.prefill(request, request.prompt - LAST_CHUNK - cache.length(request))
        self._running.append(self._waiting.popleft())
        return True

    def _preempt(self, request: Request) -> None:
        if sum(bool(other.snapshot) for other in self._waiting) < self._cache.settings.max_requests // 2:
            request.snapshot = self._cache.save(request)
            self._leave(request, request)
            self.events["preemptions"] += 1

    def _leave(self, request: Request, successor: Request) -> None:
        self._cache.release(request)
        self._running.remove(request)
        self._waiting.insert(self._random.randrange(len(self._waiting)), successor)


def settings_for(layout: Layout, requests: int, context: int) -> CacheSettings:
    """The least GPU memory that admits so many, and host memory for the snapshots too."""
    least = Sizing.of(layout, CacheSettings(max_requests=requests, max_tokens=context))
    snapshots = (requests // 2 + 1) * (least.request_host_bytes + 2 * least.request_gpu_bytes)
    host_bytes = requests * least.request_host_bytes + snapshots
    return CacheSettings(max_requests=requests, max_tokens=context, host_bytes=host_bytes)


def used_bytes(device: torch.device) -> dict[str, int]:
    return {"gpu": torch.cuda.memory_allocated() * (device.type == "cuda"), "process": process_bytes("VmRSS")}


def main(
    rows: Annotated[int, typer.Option(min=1, help="To check.")] = 10**9,
    seconds: Annotated[int, typer.Option(min=1, help="After which it gives up.")] = 600,
    model: str = "deepseek-v4-flash",
    requests: Annotated[int, typer.Option(min=2, max=256, help="That run at once.")] = 32,
    context: Annotated[int, typer.Option(min=1024, help="Of the longest request.")] = 131072,
    reply: Annotated[int, typer.Option(min=1, max=512, help="The most new tokens.")] = 400,
) -> None:
    layout, began = load_layout(model), time.monotonic()
    layout.check_uniform("the soak")
    checked, wrong, halfway = 0, 0, None
    with KVManager(layout, settings_for(layout, requests, context)) as cache:
        traffic = Traffic(cache, reply)
        while checked < rows and not wrong and time.monotonic() < began + seconds:
            seen, wrong = traffic.step()
            checked += seen
            halfway = halfway if halfway and checked > rows // 2 else used_bytes(cache.device)
        end = used_bytes(cache.device)
        traffic.close()
        stats = cache.stats()
    leaked = [name for name, pool in stats.pools.items() if pool.used]
    flat = halfway is not None and all(end[name] <= halfway[name] + GROWTH_BYTES for name in end)
    figures = {
        "device": torch.cuda.get_device_name() if cache.device.type == "cuda" else "CPU",
        "seconds": round(time.monotonic() - began, 1),
        "checked_rows": checked,
        "wrong_rows": wrong,
        **traffic.events,
        "spilled_pages": stats.spilled_pages,
        "promoted_pages": stats.promoted_pages,
        "resident_hits": stats.total_reads.resident,
        "hits": stats.total_reads.hits,
        "misses": stats.total_reads.misses,
        "used_bytes": {"halfway": halfway, "end": end},
        "leaked_pools": leaked,
    }
    print(json.dumps(figures))
    raise typer.Exit(0 if checked >= rows and not wrong and flat and not leaked else 1)


if __name__ == "__main__":
    typer.run(main)
