"""Drives vLLM's engine core, the process of `vllm serve` that schedules and runs the model."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from msgspec import structs
from vllm import EngineArgs, SamplingParams
from vllm.config import VllmConfig
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from hisparse.errors import HisparseError

STAGGER = 256  # Prompts exceed the context by up to so many tokens.
_WAVE = 32  # Requests that are added between two steps.


def config_of(flags: Sequence[str], worker: str) -> VllmConfig:
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = EngineArgs.from_cli_args(parser.parse_args(list(flags)))
    arguments.worker_cls = f"hisparse_vllm_bench.worker.{worker}"
    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


class Rig:
    def __init__(self, config: VllmConfig) -> None:
        self.config = config
        self.core = EngineCore(config, Executor.get_class(config), collect_stats=True)
        self.scheduler = self.core.scheduler
        self.history = self.scheduler.kv_cache_manager.coordinator.single_type_managers[0]
        self.ledger = getattr(self.history, "ledger", None)
        self._names = itertools.count()

    def ask(self, method: str, *arguments: Any) -> Any:
        """The first worker's answer."""
        return self.core.collective_rpc(method, args=arguments)[0]

    def outputs(self) -> list[EngineCoreOutput]:
        """Takes a step."""
        outputs, executed = self.core.step_fn()
        self.core.post_step(executed)
        if not (executed or outputs or self.core.batch_queue):
            time.sleep(0.001)  # As vLLM's own loop does while it waits for a copy.
        return [one for some in (outputs or {}).values() for one in some.outputs]

    def step(self) -> int:
        """Returns the tokens that came out. A request that vLLM preempts is dropped, not prefilled again."""
        outputs = self.outputs()
        if self.scheduler.waiting:
            self.core.abort_requests([r.request_id for r in self.scheduler.waiting if r.num_preemptions])
        return sum(len(one.new_token_ids) for one in outputs)

    def fill(self, context: int, most: int, reply_tokens: int) -> None:
        """Starts up to `most` requests of about `context` tokens, as many as vLLM admits, without prefill."""
        self.ask("fill_new_blocks", True)
        while (count := min(most - len(self.scheduler.running), _WAVE)) and not self.scheduler.waiting:
            before = len(self.scheduler.running)
            for number in range(before, before + count):
                # Requests in lockstep would all take their next blocks in the same step.
                prompt = [5] * (context + number * 37 % STAGGER) + [2 + number % 200]
                self._add(prompt, reply_tokens).num_computed_tokens = len(prompt) - 1
            self.step()
            if len(self.scheduler.running) < before + count:
                break
        self.core.abort_requests([request.request_id for request in self.scheduler.waiting])
        self._finish_imports()
        self.ask("fill_new_blocks", False)

    def first_token_seconds(self, tokens: int) -> float:
        self._add(np.random.default_rng(0).integers(2, 250, tokens).tolist(), 1)
        start = time.perf_counter()
        while not self.step():
            if not self.scheduler.running and self.scheduler.waiting:
                raise HisparseError(f"vLLM has no room for a prompt of {tokens:,} tokens")
        return time.perf_counter() - start

    def clear(self) -> None:
        self.core.abort_requests(list(self.scheduler.requests))
        while self.scheduler.has_requests() or self.core.batch_queue:
            self.step()
        self.scheduler.reset_prefix_cache()

    @contextmanager
    def spilling_all(self) -> Iterator[None]:
        """As the key `offload: always`, without a further start. No request may be admitted as it begins."""
        assert self.ledger
        settings = self.ledger.geometry.settings
        before = settings.offload
        structs.force_setattr(settings, "offload", "always")
        try:
            yield
        finally:
            structs.force_setattr(settings, "offload", before)

    def _finish_imports(self) -> None:
        """vLLM's own HiSparse then trusts its host pages, and fills what is left of the GPU with them."""
        if self.config.attention_config.hisparse_config:
            names = {request.request_id for request in self.scheduler.running}
            self.scheduler.connector.update_connector_output(KVConnectorOutput(finished_recving=names))

    def _add(self, prompt: list[int], reply_tokens: int) -> Request:
        """The prompt's hashes are random: no two share a prefix, and hashing them would take seconds."""
        count = len(prompt) // self.history.block_pool.hash_block_size * bool(self.core.request_block_hasher)
        hashes = np.frombuffer(os.urandom(32 * count), "V32").tolist()
        return self.add(f"bench-{next(self._names)}", prompt, reply_tokens, hashes)

    def add(
        self, name: str, prompt: list[int] | np.ndarray, reply_tokens: int, hashes: list[bytes]
    ) -> Request:
        request = Request(
            name,
            prompt,
            SamplingParams(max_tokens=reply_tokens, ignore_eos=True, detokenize=False),
            pooling_params=None,
            block_hasher=self.core.request_block_hasher,
            block_hashes=hashes,
        )
        self.core.add_request(request)
        return request

    def count_prompts_as_imported(self) -> None:
        """A new request that claims computed tokens gets its blocks as a connector's import would."""
        cache = self.scheduler.kv_cache_manager
        stock = cache.allocate_slots

        def allocate_slots(request: Request, *arguments: Any, **options: Any) -> Any:
            if request.status != RequestStatus.WAITING or not (claimed := request.num_computed_tokens):
                return stock(request, *arguments, **options)
            request.num_computed_tokens = 0
            blocks = stock(request, *arguments, **options | {"num_external_computed_tokens": claimed})
            request.num_computed_tokens = claimed
            return blocks

        cache.allocate_slots = allocate_slots
