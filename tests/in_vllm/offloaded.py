"""A run of an engine with the connector, and what its tests look at."""

import contextlib
import time
from collections import Counter
from functools import partial

import pytest
import torch
from vllm.v1.request import Request

from hisparse.kernels.bytes import checksum, extents
from hisparse.kernels.rows import append, copy, describe, forget, resolve, slots, sources, verify
from hisparse.offload.stats import ReadCounts
from hisparse_vllm.layer import OffloadedLayer
from tests.in_vllm.engines import ASYNC, ON_GPU, PROMPTS, offload, running, sampling
from tests.in_vllm.stepped import Stepped, name_of


@contextlib.contextmanager
def offloaded(model, oracle, settings, **options):
    """A function that begins runs in one engine, each beside stock vLLM with the same options."""
    with oracle(**options) as stock, running(model, kv_transfer_config=offload(**settings), **options) as llm:
        yield lambda: Offloaded(llm, stock)


class OneEngine:
    SETTINGS, OPTIONS = (), ()

    @pytest.fixture(scope="class")
    @classmethod
    def begin(cls, model, oracle):
        options = {"max_num_batched_tokens": 701} | ASYNC | dict(cls.OPTIONS)
        with offloaded(model, oracle, dict(cls.SETTINGS), **options) as begin:
            yield begin

    @pytest.fixture
    def run(self, begin):
        with begin() as run:
            assert run.engine.vllm_config.max_concurrent_batches == 2
            yield run


def rows_of(model):
    return next(layer for layer in model.modules() if isinstance(layer, OffloadedLayer)).shared.rows


def compiled_kernels():
    modules = (append, checksum, copy, describe, extents, forget, resolve, slots, sources, verify)
    found = (value for module in modules for value in vars(module).values())
    return sum(len(cache[0]) for kernel in found for cache in getattr(kernel, "device_caches", {}).values())


class Offloaded(Stepped):
    def __init__(self, llm, stock):
        super().__init__(llm)
        self._stock, self._hasher = stock, self.engine.engine_core.engine_core.request_block_hasher
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.history = self.scheduler.kv_cache_manager.coordinator.single_type_managers[0]
        self.rows = llm.apply_model(rows_of)[0]
        self._reads, self._moved, self._compiled = self._all_reads(), self._all_moved(), compiled_kernels()
        self.graphs = Counter()
        if ON_GPU:
            self._count_graphs(llm.collective_rpc(lambda worker: worker.model_runner.cudagraph_manager)[0])

    def request(self, name):
        """The ledger's record."""
        return next(own for key, own in self.history.ledger.requests.items() if name_of(key) == name)

    def hashes(self, name):
        """Of a prompt's pages."""
        request = Request(name, PROMPTS[name], sampling(name), None, block_hasher=self._hasher)
        step = 256 // self.pool.hash_block_size
        return request.block_hashes[step - 1 :: step]

    def preempt_last(self):
        if self.scheduler.running:
            self.scheduler._preempt_request(self.scheduler.running.pop(), time.monotonic())

    def finish(self):
        """Our replies, once all is done and free again."""
        self.assert_nothing_held()
        return self.replies()

    def assert_nothing_held(self):
        self.drain()
        assert self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1
        assert not any(block.ref_cnt for block in self.pool.blocks)
        assert self.history.block_pool.available_host_pages == self.history.plan.host_pages
        assert compiled_kernels() == self._compiled, "a kernel was compiled after the start"

    def stock_replies(self):
        return self._stock(self)

    def assert_stock(self, *names):
        found = self.finish()
        assert found.keys() == set(names) and found == self.stock_replies()

    def reads(self):
        return self._all_reads() - self._reads

    def bytes_in(self, path):
        return self._all_moved()[path] - self._moved[path]

    def evictions(self):
        """At least: each time a request starts, its misses in each group may take free slots."""
        layout, tokens = (
            self.rows.geometry.layout,
            {n: len(o.prompt_token_ids) for n, o in self.outputs.items()},
        )
        starts = [(tokens[name] + 12) // layout.ratio for name in (*tokens, *self.preempted)]
        free = sum(min(count, self.rows.geometry.hot_slots) for count in starts)
        return self.reads().misses - len(layout.groups) * free

    @contextlib.contextmanager
    def crowded(self, count=None):
        """Takes so many of the blocks that vLLM counts as free, or all."""
        taken = self.pool.get_new_blocks(count or self.pool.get_num_free_blocks())
        try:
            yield taken
        finally:
            self.pool.free_blocks(taken)

    @contextlib.contextmanager
    def full_host_pool(self, spare=0):
        host = self.history.ledger.host
        taken = host.allocate(host.free_pages - spare)
        try:
            yield
        finally:
            host.free(taken)

    def empty_the_gpu(self, count=None):
        self.drain()
        self.overwrite_free_blocks(count)

    def overwrite_free_blocks(self, count=None):
        """So many of the blocks that vLLM counts as free, or all, get other bytes."""
        with self.crowded(count) as blocks, torch.inference_mode():
            self.rows.pool[[block.block_id for block in blocks]] = 0x3C

    def overwrite_all_but_cached_prefixes(self):
        queue = self.pool.free_block_queue
        self.empty_the_gpu(queue.get_all_free_blocks().index(queue._cached_head))

    def _all_reads(self):
        self.rows.meter.publish(), self.rows.meter.wait()
        return sum(self.rows.meter.reads().values(), ReadCounts())

    def _all_moved(self):
        meter = self.rows.meter
        meter.publish(), meter.wait()
        return meter.link(meter.reads(), meter.checks()).host_to_device_bytes

    def _count_graphs(self, manager):
        def counted(kind, run, *arguments):
            self.graphs[kind] += 1
            return run(manager, *arguments)

        manager.run_fullgraph = partial(counted, "full", type(manager).run_fullgraph)
        manager.run_pw_graph = partial(counted, "piecewise", type(manager).run_pw_graph)
