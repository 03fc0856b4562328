"""Switches a model's `generate` to the core's attention layers and cache, and back."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from msgspec import structs
from transformers import DeepseekV4ForCausalLM, GenerationConfig

from hisparse.errors import ConfigError, check_range
from hisparse.layout.builder import KVFormat, build_layout
from hisparse.layout.config import SHARING_KEYS, normalise
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.offload.geometry import Geometry
from hisparse.offload.settings import CacheSettings
from hisparse.offload.stats import ReadCounts
from hisparse_transformers.forward import PackedForward
from hisparse_transformers.modes import check_mode
from hisparse_transformers.stage import Stage, StandIn
from hisparse_transformers.weights import LoadedWeights

MAX_STEP_TOKENS = 1 << 16


class OffloadedGenerate:
    """What `enable` puts in the place of `model.generate`.

    The model is changed only while a call runs, and calls run one at a time. After one, `reads` counts the
    rows that it selected in decode steps, and `gpu_bytes` is the size that its cache had on the device.
    """

    def __init__(
        self, model: Any, settings: CacheSettings, kv_format: KVFormat | None, step_tokens: int
    ) -> None:
        self.reads, self.gpu_bytes = ReadCounts(), 0
        self.stock = model.generate
        self._model, self._settings, self._step_tokens = model, settings, step_tokens
        self._lock = threading.Lock()
        config = normalise("the model", model.config.to_dict())
        self._attention = AttentionConfig.of(config)
        plain: KVFormat = "float32" if model.dtype == torch.float32 else "bfloat16"
        self._layout = build_layout(config, kv_format or plain)
        if len(self._layout.groups) < self._layout.offloadable_layers:
            keys = " and ".join(key for key in SHARING_KEYS if key in config.values)
            raise ConfigError(
                f"offload does not support {keys}: transformers lets every layer select, "
                "so sharing selections would change the output"
            )
        Geometry.of(self._layout, settings)  # These two refuse now what `generate` would refuse later.
        self._weights_by_device()

    def __call__(self, *positional: Any, **named: Any) -> Any:
        model = self._model
        arguments = inspect.signature(self.stock).bind(*positional, **named).arguments
        options = arguments.pop("kwargs", {})
        config = model._prepare_generation_config(arguments.get("generation_config"), **options)[0]
        check_mode(config, arguments | options)
        with self._lock, ExitStack() as undo:

            def prepare_cache(
                config: GenerationConfig, _: dict, mode: object, batch: int, tokens: int
            ) -> None:
                undo.enter_context(self._offloaded(batch * (config.num_return_sequences or 1), tokens))

            # Only here does transformers know the batch size and the length.
            undo.enter_context(_replaced(model, "_prepare_cache_for_generation", prepare_cache))
            return self.stock(*positional, **named)

    @contextmanager
    def _offloaded(self, requests: int, tokens: int) -> Iterator[None]:
        body, stages = self._model.model, []
        settings = structs.replace(self._settings, max_requests=requests, max_tokens=tokens)
        with ExitStack() as undo:
            for weights in self._weights_by_device():
                stages.append(stage := Stage(self._attention, self._layout, settings, weights))
                undo.enter_context(stage.cache)
                for index in weights:
                    undo.enter_context(_replaced(body.layers[index], "self_attn", StandIn(stage, index)))
            undo.enter_context(
                _replaced(body, "forward", PackedForward(body.forward, stages, self._step_tokens))
            )
            yield
            self.reads = sum((stage.cache.stats().total_reads for stage in stages), ReadCounts())
            self.gpu_bytes = sum(stage.cache.gpu_bytes for stage in stages)

    def _weights_by_device(self) -> list[dict[int, LoadedWeights]]:
        found: dict[torch.device, dict[int, LoadedWeights]] = {}
        for index, layer in enumerate(self._model.model.layers):
            weights = LoadedWeights(layer.self_attn, index, self._model.dtype)
            found.setdefault(weights.device, {})[index] = weights
        return list(found.values())


def enable(
    model: DeepseekV4ForCausalLM,
    *,
    offload: Literal["always", "never"] = "always",
    hot_rows: int | None = None,
    kv_format: KVFormat | None = None,
    step_tokens: int = 2048,
) -> OffloadedGenerate:
    """Makes `model.generate` keep ratio-4 rows in host memory. Calling it again replaces the settings.

    offload: "never" runs the same layers with every row on the device.
    hot_rows: rows kept on the device for each request and layer. Default: 2 x top-k.
    kv_format: how rows are stored. Default: in the model's type.
    step_tokens: the most prompt tokens in one forward pass.
    """
    if not isinstance(model, DeepseekV4ForCausalLM):
        raise ConfigError(f"offload needs a DeepseekV4ForCausalLM, not {type(model).__name__}")
    check_range("step_tokens", step_tokens, 1, MAX_STEP_TOKENS)
    settings = CacheSettings(max_requests=1, max_tokens=1, offload=offload, hot_rows=hot_rows)
    generate = OffloadedGenerate(model, settings, kv_format, step_tokens)
    if isinstance(generate.stock, OffloadedGenerate):
        generate.stock = generate.stock.stock
    vars(model)["generate"] = generate
    return generate


def disable(model: DeepseekV4ForCausalLM) -> None:
    """Undoes `enable`. On a model without offload it does nothing."""
    if isinstance(generate := vars(model).get("generate"), OffloadedGenerate):
        del vars(model)["generate"]
        if model.generate != generate.stock:  # It was the model's own, not its class's.
            vars(model)["generate"] = generate.stock


@contextmanager
def _replaced(owner: torch.nn.Module, name: str, value: object) -> Iterator[None]:
    inherited, before = name not in vars(owner) and hasattr(type(owner), name), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
