"""What offload could slow besides a decode step: the first token, the scheduler, and starting up."""

import random
import time

import torch

from hisparse.cache.manager import KVManager
from hisparse.engine.scheduler import Scheduler
from hisparse.engine.sequence import Completion, Sampling, Sequence
from hisparse.engine.settings import EngineSettings
from hisparse.layout.layout import Layout
from hisparse.memory.pinned import HostMemory
from hisparse.models.deepseek_v4.model import Model
from hisparse.offload.settings import CacheSettings, Offload
from hisparse.results.timing import Timing


def first_token_seconds(
    model: Model, layout: Layout, tokens: int, offload: Offload, device: torch.device
) -> float:
    """Prefills one random prompt in the engine's chunks. Here the indexer's own choices are read."""
    chunk = EngineSettings().max_batch_tokens
    prompt = torch.randint(model.config.vocab_size, (tokens,), device=device)
    with KVManager(
        layout, CacheSettings(max_requests=1, max_tokens=tokens, offload=offload), device
    ) as cache:

        def prefill(token_ids: torch.Tensor) -> float:
            cache.admit(0, tokens)
            began = time.perf_counter()
            for part in token_ids.split(chunk):
                logits = model.next_logits(part, cache.begin_step({0: len(part)}), cache)
            logits.argmax().item()
            elapsed = time.perf_counter() - began
            cache.release(0)
            return elapsed

        prefill(prompt[:chunk])  # Compiles the kernels.
        return prefill(prompt)


def scheduler_time(layout: Layout, requests: int, samples: int, device: torch.device) -> Timing:
    """The CPU's time to choose and describe a decode step of spilled requests, and to account for it."""
    engine, prompt = EngineSettings(), 4 * layout.page_tokens
    settings = CacheSettings(max_requests=requests, max_tokens=prompt + requests + samples, offload="always")
    times: list[float] = []
    with KVManager(layout, settings, device) as cache:
        scheduler = Scheduler(cache, engine.max_batch_tokens, engine.prefix_interval)
        for number in range(requests):
            tokens, sampling = [number] * (prompt - number % 4), Sampling(max_tokens=requests + samples)
            result = Completion(id=number, prompt_tokens=len(tokens))
            scheduler.add(Sequence(result, tokens, sampling, 0, random.Random(0)))
        while len(times) < samples:
            began = time.perf_counter()
            batch = scheduler.schedule()
            step = cache.begin_step({sequence.id: count for sequence, count in batch.items()}, requests)
            scheduler.advance(batch)
            if step.is_decode and len(batch) == requests:
                times.append((time.perf_counter() - began) * 1e6)
            for sequence in batch:
                if not sequence.pending:
                    sequence.tokens.append(0)
    return Timing.of(times)


def pinning_seconds(size: int, device: torch.device) -> float:
    began = time.perf_counter()
    memory = HostMemory(size, device)
    elapsed = time.perf_counter() - began
    memory.close()
    return elapsed
