"""The best load of a node, with the connector or without."""

from typing import Literal, NamedTuple

from msgspec import Struct, structs

from hisparse.layout.layout import Layout
from hisparse.planner.node.costs import VllmCosts, Work
from hisparse.planner.node.hardware import Node
from hisparse.planner.node.pool import Pool
from hisparse.planner.node.traffic import Traffic
from hisparse.planner.node.weights import Weights
from hisparse.results.vllm import ACCEPTANCE
from hisparse.units import ceil_div

MOST_SEQUENCES = 1024  # Of a rank: vLLM's default for --max-num-seqs.
_PREFIX_SHARE = 4  # The connector's resident pages leave one block in so many to cached prefixes.
Limit = Literal["gpu", "host", "latency", "prefixes", "requests", "sequences"]


class Service(Struct, frozen=True, kw_only=True):
    """What the operator asks of a node."""

    max_requests: int | None = None
    max_ms_per_token: float | None = None
    speculative_tokens: int = 0
    acceptance: float = ACCEPTANCE

    @property
    def tokens_per_step(self) -> float:
        return sum(self.acceptance**drafts for drafts in range(1 + self.speculative_tokens))


class Side(Struct, frozen=True, kw_only=True):
    """Requests and rates are the whole node's. The last two are None without a workload."""

    requests: int = 0
    limited_by: Limit
    max_num_seqs: int = 0
    speculative_tokens: int = 0
    ms_per_token: float = 0
    tokens_per_second: float = 0
    requests_per_second: float | None = None
    reused_share: float | None = None  # Of prompt tokens.


class Ranks(NamedTuple):
    """The data-parallel ranks of a node under some traffic. They step together, with equal batches."""

    layout: Layout
    weights: Weights
    costs: VllmCosts
    node: Node
    service: Service
    traffic: Traffic
    pool: Pool
    miss_rate: float = 0  # Once a batch is too large to be resident, all of it counts as spilled.
    host_pages: float = float("inf")  # Of a rank.

    def best(self) -> Side:
        ranks, longest = self.node.data_parallel_size, self.layout.pages(self.traffic.longest_tokens)
        if not self.pool.starts(longest) or self.host_pages <= longest:
            return Side(limited_by="host" if self.pool.starts(longest) else "gpu")
        loads, limit = self._loads()
        room = len(loads)
        if (demand := self._demand) and demand <= room * ranks:
            loads, limit = [*loads[: ceil_div(demand, ranks) - 1], self._load(demand)], "requests"
        if not loads:
            return Side(limited_by=limit)
        best = max(loads, key=lambda load: load.tokens_per_second)
        if (best.reused_share or 0) > (loads[-1].reused_share or 0):
            limit = "prefixes"
        elif best is not loads[-1] and limit != "latency":  # More would have to spill, and be slower.
            limit = "gpu"
        # Where demand is the limit, more of it should still be let in.
        sequences = room if limit == "requests" else best.requests // ranks
        return structs.replace(best, limited_by=limit, max_num_seqs=sequences)

    def host_pages_wanted(self, batch: int) -> float:
        """Of a rank: for its batch, the prefixes on its GPU, and all else that is asked for again."""
        if not (prompts := self.traffic.prompts):
            return batch * (self._pages + 1)
        tokens = self._copies * float(prompts.cache_tokens[-1]) / self.node.data_parallel_size
        remembered = (tokens / self.layout.page_tokens + 1) * self._remembering_factor
        return max(self.pool.blocks * self.pool.parts, remembered)

    def _loads(self) -> tuple[list[Side], Limit]:
        """At each batch that is possible, and what forbids the next."""
        loads: list[Side] = []
        for batch in range(1, MOST_SEQUENCES + 1):
            if self._spare_blocks(batch) < 0:
                return loads, "gpu"
            if self._distinct_pages(batch) > self.host_pages:
                return loads, "host"
            load = self._load(batch * self.node.data_parallel_size)
            if load.ms_per_token > (self.service.max_ms_per_token or load.ms_per_token):
                return loads, "latency"
            loads.append(load)
        return loads, "sequences"

    def _load(self, requests: int) -> Side:
        """Prompts take turns with decode, so their time is spread over the tokens of the replies."""
        ranks, service, prompts = self.node.data_parallel_size, self.service, self.traffic.prompts
        batch = ceil_div(requests, ranks)
        spilled = bool(self.pool.hot_blocks) and self._spare_blocks(batch) < self._resident_blocks(batch)
        misses, drafts = self.miss_rate * spilled, service.speculative_tokens
        work = Work.of(self.layout, self.weights, batch, self._pages, misses, ranks, drafts)
        ms, reused = self.costs.step_ms(work, self.node.gpu) / service.tokens_per_step, 0.0
        if prompts:
            reused = prompts.reused(
                ranks * self._cached_pages(batch) * self.layout.page_tokens / self._copies
            )
            ms += (
                batch
                * self.costs.prefill_ms(self.weights, prompts.tokens - reused, spilled)
                / prompts.reply_tokens
            )
        rate = 1000 * requests / ms
        return Side(
            requests=requests,
            limited_by="requests",
            speculative_tokens=drafts,
            ms_per_token=ms,
            tokens_per_second=rate,
            requests_per_second=rate / prompts.reply_tokens if prompts else None,
            reused_share=reused / prompts.tokens if prompts else None,
        )

    @property
    def _demand(self) -> int | None:
        prompts = self.traffic.prompts
        return self.service.max_requests or (prompts.conversations if prompts else None)

    @property
    def _copies(self) -> float:
        """Of the workload, side by side."""
        prompts = self.traffic.prompts
        return max((self._demand or 0) / prompts.conversations, 1) if prompts else 1

    @property
    def _remembering_factor(self) -> float:
        """The host pages that a remembered conversation takes for each page of its rows."""
        return 1 + self.pool.remembered_bytes(self._pages) / self._pages / self.layout.host_page_bytes

    @property
    def _pages(self) -> float:
        """A request's last page is half empty on average."""
        tokens, layout = self.traffic.tokens, self.layout
        return tokens / layout.page_tokens + 0.5 if self.traffic.prompts else layout.pages(int(tokens))

    def _distinct_pages(self, batch: int) -> float:
        return batch * self._pages - self.traffic.saved_tokens(batch) / self.layout.page_tokens

    def _spare_blocks(self, batch: int) -> float:
        pool = self.pool
        prefill = pool.prefill_blocks if self.traffic.prompts else 0
        return pool.blocks - prefill - pool.needed(batch, self._pages, self._distinct_pages(batch))

    def _resident_blocks(self, batch: int) -> float:
        """What it takes beyond the least to have every page on the GPU."""
        return batch * max(self._pages - self.pool.hot_blocks, 0) if self.pool.hot_blocks else 0

    def _cached_pages(self, batch: int) -> float:
        """The history that a rank keeps: on the GPU, its batch's and prefixes; or all that it remembers."""
        pool, spare = self.pool, self._spare_blocks(batch)
        idle = max(spare - self._resident_blocks(batch), min(spare, pool.blocks / _PREFIX_SHARE))
        on_gpu = min(self._distinct_pages(batch) + idle * pool.parts, self.host_pages)
        return max(on_gpu, self.host_pages / self._remembering_factor) if pool.hot_blocks else on_gpu
