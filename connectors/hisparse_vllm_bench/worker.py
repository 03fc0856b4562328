"""vLLM's worker, with stand-ins for trained weights and for prefill."""

from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from hisparse.errors import ConfigError, HisparseError
from hisparse.kernels.rows.paging import translate
from hisparse.offload.guest.rows import GuestRows
from hisparse.offload.stats import ReadCounts
from hisparse.units import GIB
from hisparse_vllm.groups import whole_blocks
from hisparse_vllm_bench.selections import PositionSelections, TraceSelections
from hisparse_vllm_bench.weights import enliven_dummy_weights

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

_CHECKED_TOKENS = 16  # About so many, and from each place in a request.
_FINITE_BYTES = (0x20, 0x40)  # In every number format of the caches.


class _Measured(Worker):
    def load_model(self, *arguments: Any, **options: Any) -> None:
        enliven_dummy_weights()
        super().load_model(*arguments, **options)
        blocks = self.model_runner.model.model.layers
        self._is_v4 = hasattr(blocks[0], "attn")
        layers = (block.attn if self._is_v4 else block.self_attn for block in blocks)
        self._layers = [layer for layer in layers if layer.indexer]  # Those that select.
        shared = getattr(self._layers[0], "shared", None)
        self._rows: GuestRows | None = shared.rows if shared else None

    def describe(self) -> dict[str, Any]:
        card = torch.cuda.get_device_properties(self.device) if self.device.type == "cuda" else None
        return {
            "device": card.name if card else "cpu",
            "card_bytes": card.total_memory if card else 0,
            "weights_bytes": int(self.model_runner.model_memory_usage),
            "pool_bytes": self._pool().nbytes if self._is_v4 else sum(view.nbytes for view in self._caches()),
        }

    def reads(self) -> ReadCounts:
        if not self._rows:
            return ReadCounts()
        with torch.inference_mode():
            self._rows.meter.publish()
        self._rows.meter.wait()
        return sum(self._rows.meter.reads().values(), ReadCounts())

    def _pool(self) -> Tensor:
        return whole_blocks(self._layers[0].swa_cache_layer.kv_cache)

    def _caches(self) -> list[Tensor]:
        """Of V3.2's family: uint8 views that cover the pool once."""
        keys = self._layers[0].indexer.k_cache.kv_cache
        if keys.stride(0) > keys[0].numel():  # All layers' bytes of a block lie together.
            return [whole_blocks(keys)]
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        caches = (getattr(layer, "kv_cache", None) for layer in layers)
        return [
            cache.view(torch.uint8) for cache in caches if cache is not None and cache.device == keys.device
        ]


class ReplayWorker(_Measured):
    """Its prefills are real."""

    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        if not self._is_v4:
            raise ConfigError("a replay takes only DeepSeek-V4")
        indexers = [layer.indexer for layer in self._layers]
        self._selections = PositionSelections(indexers, self.scheduler_config.max_num_seqs)

    def follow_traces(self, names: list[str]) -> None:
        with torch.inference_mode():
            self._selections.follow(names)

    def settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


class BenchWorker(_Measured):
    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        self._queries = 1 + self.vllm_config.num_speculative_tokens
        self._selections = TraceSelections(self._layers, self.scheduler_config.max_num_seqs, self._queries)
        self._selections.stop()
        self._filling, self._checked_rows = False, 0
        if self._rows:
            memory = self._rows.host.memory
            for first in range(0, len(memory.tensor), GIB // 8):
                memory.write(first, self._noise(min(GIB // 8, len(memory.tensor) - first)))

    def execute_model(self, step: Any) -> Any:
        with torch.inference_mode():
            self._selections.advance()
            if self._filling and step.new_block_ids_to_zero:  # Empty keys would tie every score.
                pool, blocks = self._pool(), torch.tensor(step.new_block_ids_to_zero, device=self.device)
                for some in blocks.split(128):
                    pool[some] = self._noise(len(some), pool.shape[1])
                step.new_block_ids_to_zero = None
        return super().execute_model(step)

    def fill_new_blocks(self, filling: bool) -> None:
        self._filling = filling and self._is_v4
        if filling and not self._is_v4:  # No request runs yet, and vLLM will name no blocks to be zeroed.
            with torch.inference_mode():
                for some in (some for cache in self._caches() for some in cache[1:].split(128)):
                    some.copy_(self._noise(*some.shape))

    def follow_traces(self, names: list[str], tokens: int, steps: int) -> None:
        with torch.inference_mode():
            self._selections.follow(names, tokens, steps) if steps else self._selections.stop()

    def check_next_step(self) -> None:
        """Has the next step end with a comparison of rows that it read with their host copies."""
        if rows := self._rows:

            def check_and_end() -> None:
                del rows.end
                self._check(rows, len(self.model_runner.req_states.req_id_to_index))
                rows.end()

            rows.end = check_and_end  # type: ignore[method-assign]

    def checked_rows(self) -> int:
        count, self._checked_rows = self._checked_rows, 0
        return count

    def _check(self, rows: GuestRows, requests: int) -> None:
        """Selects the step's rows again. That must fetch nothing, and gives the slots that attention read."""
        tokens = requests * self._queries
        batch, misses = rows.decodes(requests, tokens), self.reads().misses
        sample = slice(None, None, tokens // _CHECKED_TOKENS // self._queries * self._queries + 1)
        for (group, layers), chosen in zip(
            rows.geometry.layout.groups.items(), self._selections.chosen, strict=True
        ):
            slots = rows.select(batch, group, chosen[:tokens])[sample]
            on_host = translate(rows.tables.host, batch.tokens.line[sample], chosen[:tokens][sample])
            for layer in layers:
                *_, pages, host = rows.layers[layer]
                assert host
                if (
                    not torch.equal(pages.read(slots).cpu(), host.read(on_host))
                    or self.reads().misses != misses
                ):
                    raise HisparseError(f"layer {layer} read wrong rows at batch {requests}")
                self._checked_rows += int((slots >= 0).sum())

    def _noise(self, *shape: int) -> Tensor:
        return torch.randint(*_FINITE_BYTES, shape, dtype=torch.uint8, device=self.device)
