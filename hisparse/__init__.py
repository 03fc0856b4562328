"""Hierarchical sparse KV offload: the working set on the GPU, the history in host memory.

The names below are the public API; docs/api.md and docs/engine.md describe them. Other modules may change.
"""

from hisparse.cache.layer import LayerCache, Selection
from hisparse.cache.manager import KVManager
from hisparse.cache.step import Step
from hisparse.engine.engine import Engine
from hisparse.engine.sequence import Completion, Sampling
from hisparse.engine.settings import EngineSettings
from hisparse.errors import (
    CapacityError,
    CheckpointError,
    ConfigError,
    HisparseError,
    LayoutError,
    RequestError,
    TransferError,
)
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.builder import load_layout
from hisparse.layout.layout import Layout
from hisparse.metrics.snapshot import Metrics
from hisparse.offload.predicate import is_decode_batch
from hisparse.offload.request import Snapshot
from hisparse.offload.settings import CacheSettings
from hisparse.transport.settings import TransferSettings
from hisparse.transport.wire import Ticket

__all__ = [
    "CacheSettings",
    "CapacityError",
    "CheckpointError",
    "Completion",
    "ConfigError",
    "Engine",
    "EngineSettings",
    "HisparseError",
    "KVManager",
    "LayerCache",
    "Layout",
    "LayoutError",
    "Metrics",
    "RequestError",
    "RowStore",
    "Sampling",
    "Selection",
    "Snapshot",
    "Step",
    "Ticket",
    "TransferError",
    "TransferSettings",
    "is_decode_batch",
    "load_layout",
]
