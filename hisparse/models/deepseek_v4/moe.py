"""The feed-forward sub-block: a router, routed experts and a shared expert."""

from functools import partial

from torch import Tensor

from hisparse.cache.step import Step
from hisparse.kernels.backend import Kernels
from hisparse.kernels.body.route import Router
from hisparse.models.deepseek_v4.config import BodyConfig
from hisparse.models.deepseek_v4.moe_backends import BackendName, choose_variant
from hisparse.models.deepseek_v4.weights import Weights, project_float32


class MoE:
    def __init__(self, config: BodyConfig, layer: int, weights: Weights, backend: BackendName) -> None:
        name, hidden, width = f"layers.{layer}.ffn", config.hidden_size, config.moe_intermediate_size
        count, choices = config.n_routed_experts, config.num_experts_per_tok
        self._limit = config.swiglu_limit
        self._gate = weights.dense(f"{name}.gate", count, hidden)
        bias = table = None
        if config.routes_by_hash(layer):
            table = weights.table(f"{name}.gate.tid2eid", config.vocab_size, choices, count)
        else:
            bias = weights.tensor(f"{name}.gate.bias", count)
        self._router = Router(config.scoring_func, choices, config.routed_scaling_factor, bias, table)
        shapes = {"w1": (width, hidden), "w3": (width, hidden), "w2": (hidden, width)}  # gate, up, down
        self._shared = [
            weights.matrix(f"{name}.shared_experts.{part}", *shape) for part, shape in shapes.items()
        ]
        self._routed = [
            weights.matrices([f"{name}.experts.{expert}.{part}" for expert in range(count)], *shape)
            for part, shape in shapes.items()
        ]
        self.variant = choose_variant(backend, weights.device, self._routed[0].encoding)

    def __call__(self, x: Tensor, token_ids: Tensor, step: Step, kernels: Kernels) -> Tensor:
        logits = project_float32(x, self._gate)  # It needs whole multiprocessors, so it goes first.
        with step.side_lane.fork(x):
            gate, up, down = self._shared
            inner = kernels.swiglu(kernels.linear(x, gate), kernels.linear(x, up), self._limit)
            shared = kernels.linear(inner, down)
        experts, weights = kernels.route(logits, token_ids, self._router)
        grouped = partial(self.variant.grouped, dispatch=kernels.dispatch(experts, len(self._gate)))
        gate, up, down = self._routed
        with step.other_lane.fork(x):  # So no memory is idle between the two products.
            ups = grouped(x, up)
        gates = grouped(x, gate)
        step.other_lane.join()
        routed = grouped(kernels.swiglu(gates, ups, self._limit), down)
        step.side_lane.join()
        return kernels.combine(routed, weights, shared)
