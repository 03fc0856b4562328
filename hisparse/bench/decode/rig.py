"""A cache full of random history under the model, stepped as the engine steps it."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hisparse.bench.synthetic import fill_pools
from hisparse.cache.manager import KVManager
from hisparse.cache.step import Step
from hisparse.engine.graphs import GraphRunner
from hisparse.errors import HisparseError
from hisparse.kernels.backend import kernels_for
from hisparse.kernels.rows.paging import translate
from hisparse.layout.layout import Layout
from hisparse.memory.device import upload
from hisparse.models.deepseek_v4.model import Model
from hisparse.offload.settings import CacheSettings
from hisparse.traces.selections import Shape
from hisparse.units import ceil_div

SPARE_TOKENS = 512  # Room after the context, for the steps of all runs.
_STAGGER_TOKENS = 128  # The spread of the requests' lengths, so that they close groups at different steps.
_CHECKED_REQUESTS = 16


class Rig:
    """Every request holds `context` tokens or a few more. The indexer runs, but its choice is replaced."""

    def __init__(self, model: Model, layout: Layout, settings: CacheSettings, device: torch.device) -> None:
        self.model, self.context, self._real = model, settings.max_tokens - SPARE_TOKENS, kernels_for(device)
        self._fetching, self._cursor = True, 0
        kernels = self._real._replace(top_k=self._top_k, copy_rows=self._copy_rows)
        self.cache = KVManager(layout, settings, device, kernels)
        for request in range(settings.max_requests):
            self.cache.admit(request, settings.max_tokens)
            self.cache.begin_step({request: self.context + request * 37 % _STAGGER_TOKENS})
        fill_pools(self.cache, torch.Generator(device).manual_seed(0))

    def shape(self, batch: int) -> Shape:
        layout = self.cache.layout
        return Shape(len(layout.groups), batch, layout.top_k, self.context // layout.ratio, self.cache.device)

    def begin(self, batch: int, warm_up: Iterable[Tensor], fetching: bool = True) -> None:
        """Starts a run of the first `batch` requests. Only the hot buffers see the `warm_up` selections."""
        cache = self.cache
        self._batch, self._fetching = dict.fromkeys(range(batch), 1), fetching
        self._chosen = torch.empty(self.shape(batch)[:3], dtype=torch.int32, device=cache.device)
        self._runner = GraphRunner(self._forward)
        if cache.pools.arena.spilling:  # An earlier run may have seen the very steps that this one times.
            cache.pools.arena.spill_area.clear()
        step = cache.begin_step(self._batch)
        self._lines = step.tokens.line.clone()
        for rows in warm_up if cache.geometry.offloads else ():
            for group, chosen in zip(cache.layout.groups, rows, strict=True):
                cache.layer(group).select(step, chosen)

    def step(self, rows: Tensor) -> float:
        """Microseconds from the start of a step that reads `rows` until its tokens are on the CPU."""
        token_ids = self._prepare(rows)
        began = time.perf_counter()
        step = self.cache.begin_step(self._batch, pad_to=len(self._batch))
        logits = self._runner(upload(token_ids, self.cache.device), step)
        logits.argmax(1).tolist()
        elapsed = (time.perf_counter() - began) * 1e6
        if not logits.isfinite().all():
            raise HisparseError("the model's logits are not finite")
        return elapsed

    def step_eagerly(self, rows: Tensor) -> None:
        self._forward(upload(self._prepare(rows), self.cache.device), self.cache.begin_step(self._batch))

    def check(self, rows: Tensor) -> None:
        """Raises unless the last step, given `rows`, left the host's bytes in the slots of some requests."""
        pools, sample = self.cache.pools, slice(None, None, ceil_div(len(self._batch), _CHECKED_REQUESTS))
        for (group, slots), chosen in zip(self._slots.items(), rows, strict=True):
            on_host = translate(pools.rows.tables.host, self._lines[sample], chosen[sample])
            if not torch.equal(
                pools.rows.stores[group].read(slots[sample]).cpu(),
                pools.host_rows.stores[group].read(on_host),
            ):
                raise HisparseError(f"layer {group} read wrong bytes at batch {len(self._batch)}")

    def _prepare(self, rows: Tensor) -> np.ndarray:
        """Hands the rows to the stand-in for top-k, and draws the step's tokens."""
        pools = self.cache.pools
        if not pools.geometry.offloads:  # Here top-k gives slots.
            rows = translate(pools.rows.tables.resident, self._lines, rows)
        self._chosen.copy_(rows)
        if rows.is_cuda:
            torch.cuda.synchronize()
        return np.random.default_rng(self.cache.length(0)).integers(
            self.model.config.vocab_size, size=len(self._batch)
        )

    def _forward(self, token_ids: Tensor, step: Step) -> Tensor:
        self._cursor, self._slots = 0, step.selections  # A graph's replays fill the tensors of its capture.
        return self.model.next_logits(token_ids, step, self.cache)

    def _top_k(self, scores: Tensor, *arguments: Any) -> Tensor:
        self._real.top_k(scores, *arguments)
        first, self._cursor = self._cursor, self._cursor + len(scores)
        return self._chosen.flatten(0, 1)[first : self._cursor]

    def _copy_rows(self, *arguments: Any, **options: int) -> None:
        if self._fetching:
            self._real.copy_rows(*arguments, **options)
