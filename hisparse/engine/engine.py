"""Generates text with a DeepSeek-V4 checkpoint, on the offloading cache."""

import itertools
import logging
import os
import random
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Self, cast

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from hisparse.cache.manager import KVManager
from hisparse.engine.exports import Exports
from hisparse.engine.graphs import GraphRunner
from hisparse.engine.identity import model_identity
from hisparse.engine.imports import Imports
from hisparse.engine.recorder import Recorder
from hisparse.engine.sampling import sample, sample_both_ways
from hisparse.engine.scheduler import Scheduler
from hisparse.engine.sequence import NO_TOKEN, Completion, FinishReason, Pick, Sampling, Sequence
from hisparse.engine.settings import EngineSettings, check_ring, fit_to_machine
from hisparse.engine.source import ModelSource
from hisparse.engine.status import EngineStatus
from hisparse.engine.vocabulary import Prompt
from hisparse.errors import ContextError, RequestError, TransferError, check_range
from hisparse.layout.builder import build_layout
from hisparse.memory.device import choose_device, upload
from hisparse.metrics.requests import Timing
from hisparse.metrics.snapshot import Metrics
from hisparse.progress import Track, silent
from hisparse.transport.exporter import Exporter
from hisparse.transport.importer import Importer
from hisparse.transport.keeper import Keeper
from hisparse.transport.wire import Ticket
from hisparse.units import next_power_of_two, round_up

_IDLE_SECONDS = 0.001  # That a step sleeps when all its requests wait for transfers.
_WRONG_ROW = "a cached row differs from its host copy, so the reply could be wrong; send the request again"
_CUT_SHORT = "the engine is unusable, since an error cut its bookkeeping short; make a new one"
_log = logging.getLogger(__name__)


class Engine:
    """Continuous batching on one GPU, or on the CPU. `model` is a folder or a hub name. Use one thread."""

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelSource,
        settings: EngineSettings | None = None,
        track: Track = silent,
    ) -> None:
        settings = self.settings = settings or EngineSettings()
        device = choose_device(settings.device)
        if settings.expects_transfers:
            check_ring(settings.transfer, device)
        source = model if isinstance(model, ModelSource) else ModelSource.open(model)
        layout = build_layout(source.config, settings.kv_format, settings.key_format)
        cache_settings = settings.for_cache(layout)
        dtype = getattr(torch, settings.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
        self.vocabulary = source.vocabulary
        self.model = source.load(dtype, device, cache_settings.max_tokens, settings.moe_backend, track)
        self.cache = KVManager(layout, fit_to_machine(layout, cache_settings, device), device)
        if settings.verify_rows and not self.cache.geometry.offloads:
            _log.warning("verify_rows has nothing to check: with these settings no row is offloaded")
        self._scheduler = Scheduler(self.cache, settings.max_batch_tokens, settings.prefix_interval)
        capturable = all(variant.capturable for variant in self.model.moe_variants)
        self._graphs = settings.cuda_graphs and capturable and device.type == "cuda"
        self._runner = GraphRunner(partial(self.model.next_logits, cache=self.cache), enabled=self._graphs)
        self._sequences: dict[int, Sequence] = {}
        self._ids = itertools.count()
        self._changing = False  # Set before a change and cleared after it, so that no error can go unnoticed.
        self.computed_tokens = 0  # Run through the model so far.
        # Now, even if no transfer ever comes: later, the files may hold other weights than those loaded.
        identity, transfer = model_identity(source, layout, dtype), settings.transfer
        self._exports = Exports(
            self.cache,
            self._scheduler.reuse,
            lambda: Exporter(check_ring(transfer, device), identity, device),
        )
        self._imports = Imports(
            self.cache,
            self._scheduler,
            self.vocabulary.size,
            lambda: Importer(check_ring(transfer, device), identity, device),
        )
        self._decliner = Keeper(transfer)  # Unlike an importer, it needs no ring and no NIXL.
        self._recorder = Recorder(settings, self.cache, self._scheduler, self._exports, self._imports)
        if settings.role != "both":
            (self._exports if settings.role == "prefill" else self._imports).open()
        elif settings.expects_transfers:
            check_ring(transfer, device)

    @property
    def unfinished(self) -> int:
        return len(self._sequences)

    @property
    def failure(self) -> str | None:
        """Set once an error, such as Ctrl-C, has come in the middle of a change. Read it between calls.

        The engine then refuses to submit and to step. It can still abort requests, and be closed.
        """
        return self.cache.failure or (_CUT_SHORT if self._changing else None)

    def submit(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        priority: int = 0,
        *,
        export: bool = False,
        ticket: Ticket | None = None,
        timing: Timing | None = None,
    ) -> Completion:
        """Queues a request, and returns the result that later steps fill in.

        A higher `priority` runs first and may preempt. A request that could never fit is refused here.
        With `export` it ends after one token, and its result has a ticket. Another engine that is
        given the same request and that `ticket` takes the cache from this one, and continues.
        A server gives the `timing` that it began when the request arrived.
        """
        self._check_usable()
        sampling, context = sampling or Sampling(), self.cache.settings.max_tokens
        tokens = self.vocabulary.encode(prompt, context)
        if not isinstance(sampling, Sampling):
            raise RequestError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        check_range("priority", priority, -(1 << 63), (1 << 63) - 1, RequestError)
        self._check_role(export, ticket)
        sampling = self.vocabulary.resolve(sampling)
        if export:
            sampling = structs.replace(sampling, max_tokens=1, min_tokens=min(sampling.min_tokens, 1))
        check_context(len(tokens), sampling, context)
        result = Completion(id=next(self._ids), prompt_tokens=len(tokens))
        result.logprobs = None if sampling.logprobs is None else []
        seed = None if sampling.seed is None else int(sampling.seed) % (1 << 64)
        sequence = Sequence(
            result,
            tokens,
            sampling,
            priority,
            random.Random(seed),
            export=export,
            end_ids=self.vocabulary.end_ids,
        )
        if (refusal := self.cache.refusal(sequence.cache_tokens)) and refusal.permanent:
            raise refusal
        if timing:
            sequence.timing, sequence.waiting_since = timing, timing.arrived
        if export or ticket:
            (self._exports if export else self._imports).open()
        self._change(lambda: self._add(sequence, ticket))
        return result

    def decline(self, ticket: Ticket) -> None:
        """Tells a ticket's exporter that its request will not be submitted here. Any thread may call it."""
        self._decliner.decline(ticket)

    def revoke(self, ticket: Ticket) -> None:
        """Ends the lease of an export of this engine that nobody will import. A later step frees it."""
        if exporter := self._exports.exporter:
            self._change(lambda: exporter.revoke(ticket))

    def abort(self, request_id: int) -> None:
        """Frees a request, wherever it is. Aborting one that has finished does nothing."""
        if not (sequence := self._sequences.get(request_id)):
            return
        if self.failure:  # The queues cannot be trusted.
            self._conclude(self._sequences.pop(request_id), "abort")
        else:
            self._change(lambda: self._finish(sequence, "abort"))

    def step(self) -> list[Completion]:
        """Runs one forward pass, and returns the results that gained a token or ended.

        If it raises, the requests that were in the pass go back to the queue, and recompute, unless
        `failure` is now set. An engine that exports must go on stepping while idle, since steps free
        what has been read or has expired.
        """
        self._check_usable()
        began, batch, picks = time.perf_counter(), dict[Sequence, int](), dict[Sequence, Pick]()
        self._changing, in_model = True, False
        try:
            imported = self._take_transfers()
            if batch := self._scheduler.schedule(self._exports.hold_memory or self._imports.hold_memory):
                in_model = True
                logits, decodes = self._launch(batch)
                in_model = False
                self._scheduler.advance(batch)
                in_model = True
                picks = self._sample(batch, logits)
                in_model = False
                if decodes:  # Sampling has waited for the device, so the counts are here.
                    self._recorder.fetched(batch)
                picks |= dict.fromkeys(self._corrupted(), Pick(NO_TOKEN))
                for sequence, pick in picks.items():
                    self._extend(sequence, pick)
                self._recorder.stepped(batch, began)
                self._recorder.extended(picks)
        except BaseException as error:
            # The model changes only its own requests' rows, and a failed write-back changes nothing.
            if (in_model or isinstance(error, TransferError)) and not self.cache.failure:
                self._take_back(batch)
                self._changing = False
            raise
        self._changing = False
        if self._sequences and not batch:
            time.sleep(_IDLE_SECONDS)
        return [sequence.result for sequence in dict.fromkeys([*imported, *picks])]

    def generate(self, prompts: Iterable[Prompt], sampling: Sampling | None = None) -> list[Completion]:
        """Runs prompts to their ends, and returns the results in the same order."""
        if isinstance(prompts, str):
            raise RequestError("generate takes a list of prompts, not one text")
        results: list[Completion] = []
        try:
            results.extend(self.submit(prompt, sampling) for prompt in prompts)
            for result in results:
                while result.id in self._sequences:
                    self.step()
        finally:
            for result in results:
                self.abort(result.id)
        return results

    def metrics(self) -> Metrics:
        """All counts up to the last step. Any thread may call it, and it waits for nothing."""
        return self._recorder.snapshot()

    def status(self) -> EngineStatus:
        """Queues, pools and transfers."""
        return EngineStatus.of(self.metrics(), self.computed_tokens)

    def close(self) -> None:
        self._change(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_usable(self) -> None:
        if self.failure:
            raise RequestError(self.failure)

    def _change(self, change: Callable[[], object]) -> None:
        failed, self._changing = self._changing, True
        change()
        self._changing = failed

    def _close(self) -> None:
        self._exports.close()
        self._imports.close()
        self._decliner.close()
        self.cache.close()

    def _add(self, sequence: Sequence, ticket: Ticket | None) -> None:
        if ticket:
            sequence.timing.importing()
            self._imports.add(sequence, ticket)
        else:
            self._scheduler.add(sequence)
        self._sequences[sequence.id] = sequence

    def _check_role(self, export: bool, ticket: Ticket | None) -> None:
        if ticket is not None and not isinstance(ticket, Ticket):
            raise RequestError(f"ticket must be a Ticket, not {type(ticket).__name__}")
        if export and ticket:
            raise RequestError("a request cannot be both imported and exported")
        if (role := self.settings.role) == ("decode" if export else "prefill" if ticket else None):
            raise RequestError(
                f"a worker in the {role} role does not {'export' if export else 'import'} requests"
            )
        if ticket:
            self.settings.transfer.check_peer(ticket.host)

    def _take_transfers(self) -> list[Sequence]:
        """Frees the exports that have ended. Returns the sequences that an import has given a token."""
        self._exports.collect()
        imported = []
        for sequence, pick in self._imports.advance(self._exports.hold_memory):
            self._extend(sequence, pick)
            imported.append(sequence)
        self._recorder.extended(imported)
        return imported

    def _launch(self, batch: dict[Sequence, int]) -> tuple[Tensor, bool]:
        """The logits after each sequence's new tokens, and whether it is a decode step."""
        counts = {sequence.id: count for sequence, count in batch.items()}
        step = self.cache.begin_step(counts, self._padding(len(batch)))
        token_ids = np.zeros(step.shape.tokens, dtype=np.int64)
        new = [token for s, count in batch.items() for token in s.tokens[s.computed : s.computed + count]]
        token_ids[: len(new)] = new
        logits = self._runner(upload(token_ids, self.cache.device), step)
        self.computed_tokens += len(new)
        self._recorder.launched(batch)
        return logits, step.is_decode

    def _sample(self, batch: dict[Sequence, int], logits: Tensor) -> dict[Sequence, Pick]:
        """The next token of each sequence that has now seen all its tokens."""
        ready = {place: sequence for place, sequence in enumerate(batch) if not sequence.pending}
        logits = logits[: len(batch)] if len(ready) == len(batch) else logits[list(ready)]
        picks = sample(logits, list(ready.values())) if ready else []
        return {
            sequence: sample_both_ways(logits[line], sequence) if sequence.export else picks[line]
            for line, sequence in enumerate(ready.values())
        }

    def _take_back(self, batch: dict[Sequence, int]) -> None:
        """The cache may hold half a step, and must not be continued from or saved."""
        for sequence in self._corrupted():
            self._finish(sequence, "error")
        for sequence in batch:
            if sequence.id in self._sequences:
                self._scheduler.requeue(sequence)

    def _corrupted(self) -> list[Sequence]:
        sequences = [self._sequences[cast(int, request_id)] for request_id in self.cache.corrupted()]
        for sequence in sequences:
            _log.error("Request %d failed: %s", sequence.id, _WRONG_ROW)
            sequence.result.error = _WRONG_ROW
        if sequences:
            self._exports.revoke_suspects()
            while self._scheduler.reuse.index.evict():  # Any prefix may have been computed from the row.
                pass
        return sequences

    def _padding(self, requests: int) -> int | None:
        """Decode batches come in a few sizes, so that few graphs serve them."""
        size = min(next_power_of_two(requests), round_up(requests, 8), self.cache.settings.max_requests)
        return size if self._graphs else None

    def _extend(self, sequence: Sequence, pick: Pick) -> None:
        result, sampling = sequence.result, sequence.sampling
        if pick.token == NO_TOKEN:
            result.error = result.error or "the model's logits are not finite; check its weights"
            return self._finish(sequence, "error")
        if sequence.export:
            self._exports.offer(sequence, pick)
            pick = pick.under(sampling)
        sequence.append(pick.token)
        if result.logprobs is not None and pick.logprobs:
            result.logprobs.append(pick.logprobs)
        if sequence.stops_at(pick.token):
            self._finish(sequence, "stop")
        elif len(sequence.tokens) == result.prompt_tokens + sampling.max_tokens:
            self._finish(sequence, "length")

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        if not self._imports.remove(self._sequences.pop(sequence.id)):
            self._scheduler.remove(sequence)
        self._conclude(sequence, reason)

    def _conclude(self, sequence: Sequence, reason: FinishReason) -> None:
        sequence.timing.end()
        sequence.result.finish_reason = reason
        sequence.result.text = self.vocabulary.decode(
            sequence.result.token_ids, sequence.sampling.skip_special_tokens
        )


def check_context(prompt_tokens: int, sampling: Sampling, limit: int) -> None:
    if prompt_tokens + sampling.max_tokens > limit:
        asked = f"{prompt_tokens:,} prompt tokens and {sampling.max_tokens:,} new ones"
        raise ContextError(f"{asked} exceed the context of {limit:,}")
