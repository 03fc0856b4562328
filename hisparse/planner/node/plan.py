"""Whether a node gains from offload, how sure that is, and what to type."""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct, structs

from hisparse.errors import CapacityError, ConfigError, TraceError
from hisparse.layout.builder import build_layout
from hisparse.layout.config import ModelConfig, load_config
from hisparse.layout.sharing import without_sharing
from hisparse.offload.geometry import Geometry
from hisparse.offload.settings import MAX_HOT_ROWS, CacheSettings
from hisparse.planner import defaults
from hisparse.planner.forecast import LEAST_STEPS
from hisparse.planner.misses import own_miss_rates
from hisparse.planner.node.command import serve_arguments, served_model
from hisparse.planner.node.costs import VllmCosts
from hisparse.planner.node.hardware import Node
from hisparse.planner.node.pool import Pool
from hisparse.planner.node.sides import MOST_SEQUENCES, Ranks, Service, Side
from hisparse.planner.node.traffic import Traffic
from hisparse.planner.node.weights import Weights
from hisparse.progress import Track, silent
from hisparse.traces.trace import SHIPPED, Trace, load_trace
from hisparse.units import GIB, format_bytes, format_tokens

LEAST_NODE_GAIN = 1.1  # A smaller one is within the error of the costs.
_AS_GOOD = 0.97  # Of the best throughput. The smallest such hot buffer wins, the connector's default.
_MOST_POOL_GIB = 1 << 14  # That the connector takes.
# That a hot buffer may hold beside its drafts'. The first is the connector's default.
_SELECTIONS = (2, 4, 8)
_USUAL_GPUS = 8  # Of a machine.
_RUN_ON = ("h100", "h200")


class NodePlan(Struct, frozen=True, kw_only=True):
    version: int = 1
    model: str
    node: Node
    service: Service
    context: int  # The longest request.
    weights_bytes: int  # This and the next are of each GPU, under `arguments`.
    cache_bytes: int
    stock: Side
    offloaded: Side
    hot_rows: int
    miss_rate: float
    host_pool_bytes: int
    pays: bool
    speedup: float | None  # None if stock vLLM can run nothing.
    arguments: list[str]  # Of `vllm serve`: with the connector if it pays, or else without.
    fitted: str
    extrapolated: list[str]  # A sentence for each way in which this differs from what was measured.
    assumed: list[str]


class NodePlanner:
    def __init__(
        self, config: ModelConfig, node: Node, service: Service, costs: VllmCosts | None = None
    ) -> None:
        self._config, self._node, self._service = config, node, service
        self._costs = costs or defaults.VLLM
        self.layout = build_layout(without_sharing(config))  # vLLM's V4 selects in each layer.
        self._weights = Weights.of(config, self.layout, node)
        if not self.layout.groups:
            raise config.error("it has no layer that selects rows, so nothing to offload")
        if service.speculative_tokens and any(key.startswith("dspark_") for key in config.values):
            raise config.error(
                "it drafts with DSpark, and only MTP is planned: leave out --speculative-tokens"
            )
        self._cache_bytes(service.speculative_tokens)
        # Where drafts cost more than they gain, dropping them must not count as a gain of either side.
        self._drafts = sorted({0, service.speculative_tokens})

    def plans(
        self,
        traffics: Sequence[Traffic],
        hot_rows: int | None = None,
        traces: Sequence[Trace] = (),
        warmup: int | None = None,
        track: Track = silent,
    ) -> list[NodePlan]:
        """One for each traffic. Without `traces`, rows miss as they do in the built-in ones."""
        k = self.layout.top_k
        # Only the operator's own traces can justify more than the connector's default.
        selections = _SELECTIONS if traces else _SELECTIONS[:1]
        longest = max(traffic.longest_tokens for traffic in traffics)
        buffers = {
            (drafts, self._geometry(longest, hot_rows or self._hot_rows(count, drafts), drafts).hot_rows)
            for drafts in self._drafts
            for count in selections
        }
        if traces and max(len(trace.rows) for trace in traces) < LEAST_STEPS:
            raise TraceError(f"a trace needs {LEAST_STEPS} steps to show the misses of steady decode")
        sizes = sorted({rows for _, rows in buffers})
        rates = own_miss_rates(traces or [*map(load_trace, SHIPPED)], k, sizes, warmup, track)
        miss_rates = {(drafts, rows): rates[rows] for drafts, rows in buffers}
        return [self._plan(traffic, miss_rates, traces) for traffic in traffics]

    def _plan(
        self, traffic: Traffic, miss_rates: Mapping[tuple[int, int], float], traces: Sequence[Trace]
    ) -> NodePlan:
        """`miss_rates` are by drafts and hot rows."""
        node, service, layout, longest = self._node, self._service, self.layout, traffic.longest_tokens
        host_bytes = min(node.host_bytes or math.inf, _MOST_POOL_GIB * GIB) * 100 // GIB / 100 * GIB
        ways = {
            (drafts, rows): self._stock(traffic, drafts)._replace(
                pool=Pool.offloaded(self._geometry(longest, rows, drafts), self._cache_bytes(drafts)),
                miss_rate=rate,
                host_pages=host_bytes // node.data_parallel_size // layout.host_page_bytes,
            )
            for (drafts, rows), rate in miss_rates.items()
        }
        stocks = (self._stock(traffic, drafts).best() for drafts in self._drafts)
        stock = max(stocks, key=lambda side: side.tokens_per_second)
        sides = {key: way.best() for key, way in ways.items()}
        most = max(side.tokens_per_second for side in sides.values())
        drafts, rows = min(key for key, side in sides.items() if side.tokens_per_second >= _AS_GOOD * most)
        offloaded, way = sides[drafts, rows], ways[drafts, rows]
        if not stock.requests and not offloaded.requests:
            raise self._nothing_runs(offloaded, longest)
        pages = max(way.host_pages_wanted(offloaded.max_num_seqs), layout.pages(longest) + 1)
        wanted_gib = math.ceil(pages * layout.host_page_bytes * node.data_parallel_size / GIB)
        pool_gib = min(wanted_gib, round(host_bytes / GIB, 2))
        pays = offloaded.tokens_per_second >= LEAST_NODE_GAIN * stock.tokens_per_second
        chosen = offloaded if pays else stock
        # Left out, the hot buffer grows with any drafts that are added to the command.
        settings = {"host_pool_gib": pool_gib} | (
            {} if rows == self._hot_rows(_SELECTIONS[0], drafts) else {"hot_rows": rows}
        )
        settings |= {"remember": True} if traffic.prompts else {}
        return NodePlan(
            model=layout.name,
            node=node,
            service=service,
            context=longest,
            weights_bytes=self._weights.held_bytes(drafting=chosen.speculative_tokens > 0),
            cache_bytes=self._cache_bytes(chosen.speculative_tokens),
            stock=stock,
            offloaded=offloaded,
            hot_rows=rows,
            miss_rate=way.miss_rate,
            host_pool_bytes=int(pool_gib * GIB),
            pays=pays,
            speedup=offloaded.tokens_per_second / stock.tokens_per_second if stock.requests else None,
            arguments=serve_arguments(
                served_model(self._config.name),
                node,
                longest,
                chosen.max_num_seqs,
                chosen.speculative_tokens,
                settings if pays else None,
            ),
            fitted=f"Times and vLLM's own memory come from one run of one rank of {defaults.MODEL} "
            f"on an {self._costs.gpu}, with random weights.",
            extrapolated=list(self._extrapolations(traffic, max(stock.requests, offloaded.requests))),
            assumed=list(self._assumptions(traffic, traces)),
        )

    def _stock(self, traffic: Traffic, drafts: int) -> Ranks:
        pool = Pool.stock(self.layout, self._cache_bytes(drafts), 1 + drafts)
        service = structs.replace(self._service, speculative_tokens=drafts)
        return Ranks(self.layout, self._weights, self._costs, self._node, service, traffic, pool)

    def _cache_bytes(self, drafts: int) -> int:
        node, weights = self._node, self._weights.held_bytes(drafting=drafts > 0)
        left = node.gpu.memory_bytes - weights
        size = node.cache_bytes or left - int(self._costs.reserve_gib * GIB)
        if not 0 < size <= left:
            other = "--gpu-gib asks for" if node.cache_bytes else "vLLM needs about"
            raise CapacityError(
                f"the weights take {format_bytes(weights)} of each GPU's "
                f"{format_bytes(node.gpu.memory_bytes)}, and {other} "
                f"{format_bytes(node.cache_bytes or left - size)} more: "
                "raise --data-parallel-size or --tensor-parallel-size",
                "gpu",
                permanent=True,
            )
        return size

    def _hot_rows(self, selections: int, drafts: int) -> int:
        return min((selections + drafts) * self.layout.top_k, MAX_HOT_ROWS)

    def _geometry(self, tokens: int, hot_rows: int, drafts: int) -> Geometry:
        settings = CacheSettings(
            max_requests=MOST_SEQUENCES,
            max_tokens=tokens,
            offload="always",
            hot_rows=hot_rows,
            max_queries=1 + drafts,
        )
        return Geometry.of(self.layout, settings)

    def _nothing_runs(self, side: Side, tokens: int) -> Exception:
        if side.limited_by == "latency":
            return ConfigError("even one request on each rank is slower than --max-ms-per-token allows")
        return CapacityError(
            f"no request fits: {format_bytes(self._cache_bytes(0))} of cache on each GPU cannot prefill "
            f"{tokens:,} tokens{', and the host pool cannot hold them' * (side.limited_by == 'host')}",
            side.limited_by,
            permanent=True,
        )

    def _extrapolations(self, traffic: Traffic, requests: int) -> Iterator[str]:
        node, costs, layout = self._node, self._costs, self.layout
        timed = build_layout(load_config(defaults.MODEL))
        if (layout.layers, layout.top_k) != (timed.layers, timed.top_k):
            yield f"Only {defaults.MODEL} was timed. This model's times follow from its size."
        if build_layout(self._config).groups != layout.groups:
            yield "The config has layers share selections. vLLM ignores that, and so does this plan."
        if node.gpu.name != costs.gpu:
            how = "size and rate" if node.gpu.terabytes_per_second else "size"
            yield f"The fit is to an {costs.gpu}. This GPU is taken to differ only in its memory's {how}."
        if node.gpu.name not in _RUN_ON:
            yield f"The connector has run only on an {' and an '.join(_RUN_ON)}."
        if node.gpus > 1:
            yield "Only one GPU was timed. Traffic between GPUs and waits for the slowest rank are left out."
        if (batch := math.ceil(requests / node.data_parallel_size)) > costs.most_requests:
            yield f"Only batches of up to {costs.most_requests:,} were timed, and a rank here runs {batch:,}."
        if not costs.least_tokens <= traffic.tokens <= costs.most_tokens:
            least, most = map(format_tokens, (costs.least_tokens, costs.most_tokens))
            yield f"Requests of {least} to {most} tokens were timed, and these have {traffic.tokens:,.0f}."
        if self._service.speculative_tokens:
            yield "Speculation was not fitted. A draft is taken to cost as much as any token."
        if traffic.prompts:
            yield "Prefill was timed for one prompt alone, and mixed steps and resuming a prefix not at all."

    def _assumptions(self, traffic: Traffic, traces: Sequence[Trace]) -> Iterator[str]:
        node, service = self._node, self._service
        yield "The CPU schedules a step faster than the GPU runs it. A slow one takes the gain away."
        if not traffic.prompts:
            yield "Steady decode of equally long requests, with no prefill: give --workload."
        elif not service.max_requests:
            count = traffic.prompts.conversations
            yield f"Only the workload's {count:,} conversations run: give --max-requests."
        if traffic.prompts:
            yield "Stock vLLM runs without --kv-offloading-size, which keeps prefixes in host memory too."
        if traffic.prompts and node.data_parallel_size > 1:
            yield "A router keeps each conversation on one rank."
        if node.gpus > _USUAL_GPUS:
            yield (
                f"One machine holds all {node.gpus} GPUs. For several, add vLLM's flags for nodes, "
                "and divide host_pool_gib among them."
            )
        if not traces:
            yield "Rows miss as in the built-in traces, which are another model's: give --trace."
        elif (
            2 * (tokens := min(int(trace.rows[-1]) for trace in traces) * self.layout.ratio) <= traffic.tokens
        ):
            yield f"Requests miss no more than the trace of {tokens:,} tokens; longer ones usually do."
        if node.cache_bytes is None:
            yield f"vLLM needs {self._costs.reserve_gib:.1f} GiB of each GPU beside weights and cache."
        if node.host_bytes is None:
            yield "Host memory is no limit: give --host-memory-gib."
        if service.speculative_tokens:
            yield f"A draft is accepted with a chance of {service.acceptance:.0%}: give --acceptance."
