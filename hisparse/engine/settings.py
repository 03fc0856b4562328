"""What a user chooses about an engine, and cache sizes that fit the machine where they do not."""

from typing import Literal, get_args

import torch
from msgspec import Struct, structs

from hisparse.cache.sizing import Sizing
from hisparse.errors import ConfigError, check_range
from hisparse.layout.builder import KeyFormat, KVFormat
from hisparse.layout.layout import Layout
from hisparse.memory.device import available_bytes, require_memory
from hisparse.memory.headroom import available_host_bytes
from hisparse.models.deepseek_v4.moe_backends import BackendName
from hisparse.offload.geometry import Geometry
from hisparse.offload.settings import MAX_TOKENS, CacheSettings, Offload, Policy, SpillTransport
from hisparse.transport.settings import TransferSettings
from hisparse.units import GIB

DType = Literal["float32", "bfloat16"]
Role = Literal["both", "prefill", "decode"]
DEFAULT_CONTEXT = 1 << 17
_ACTIVATION_BYTES = 6 * GIB  # Left free on a GPU for a prefill step, or half of what is free if that is less.
_USUAL_HOST_BYTES = 32 * GIB


class EngineSettings(Struct, frozen=True, kw_only=True):
    """Sizes and modes of an `Engine`. Those that `CacheSettings` also has mean the same.

    max_context: the most tokens of a prompt and its reply. Default: the model's limit, up to 128K.
    max_requests: requests that run at once, if the GPU budget allows so many. Others wait.
    max_batch_tokens: the most prompt tokens in a step.
    prefix_interval: tokens between the points of a long text from which others can resume; 0 turns
        prefix reuse off.
    dtype: of weights and activations. Default: bfloat16 on a GPU, float32 on the CPU.
    role: "prefill" exports requests and "decode" imports them. "both" starts either when first asked.
    """

    offload: Offload = "auto"
    hot_rows: int | None = None
    policy: Policy = "decayed"
    gpu_bytes: int | None = None
    host_bytes: int | None = None
    max_context: int | None = None
    max_requests: int = 64
    max_batch_tokens: int = 4096
    prefix_interval: int = 4096
    dtype: DType | None = None
    kv_format: KVFormat = "fp8"
    key_format: KeyFormat | None = None
    moe_backend: BackendName = "auto"
    cuda_graphs: bool = True
    device: str | None = None
    spill_transport: SpillTransport = "local"
    verify_rows: float = 0
    role: Role = "both"
    transfer: TransferSettings = TransferSettings()

    def __post_init__(self) -> None:
        if self.dtype not in (None, *get_args(DType)):
            raise ConfigError(f"dtype must be one of {', '.join(get_args(DType))}, not {self.dtype!r}")
        if self.role not in get_args(Role):
            raise ConfigError(f"role must be one of {', '.join(get_args(Role))}, not {self.role!r}")
        check_range("max_batch_tokens", self.max_batch_tokens, 1, 1 << 16)
        check_range("prefix_interval", self.prefix_interval, 0, MAX_TOKENS)
        if self.max_context is not None:
            check_range("max_context", self.max_context, 2, MAX_TOKENS)

    @property
    def expects_transfers(self) -> bool:
        return self.role != "both" or _ring_bytes(self.transfer) > _ring_bytes(TransferSettings())

    def for_cache(self, layout: Layout) -> CacheSettings:
        """The cache's settings as given, checked against the layout."""
        if self.prefix_interval % layout.page_tokens:
            raise ConfigError(f"prefix_interval must be a multiple of a page's {layout.page_tokens} tokens")
        settings = CacheSettings(
            max_requests=self.max_requests,
            max_tokens=self.max_context or min(layout.max_tokens, DEFAULT_CONTEXT),
            offload=self.offload,
            gpu_bytes=self.gpu_bytes,
            host_bytes=self.host_bytes,
            hot_rows=self.hot_rows,
            policy=self.policy,
            spill_transport=self.spill_transport,
            verify_rows=self.verify_rows,
        )
        Geometry.of(layout, settings)
        return settings


def check_ring(transfer: TransferSettings, device: torch.device) -> TransferSettings:
    require_memory(_ring_bytes(transfer), device, "the staging ring", "gpu")
    return transfer


def _ring_bytes(transfer: TransferSettings) -> int:
    return transfer.slots * transfer.chunk_bytes


def fit_to_machine(layout: Layout, settings: CacheSettings, device: torch.device) -> CacheSettings:
    """Fills in the budgets, and lowers `max_requests` to what the GPU budget is worth."""
    sizing, gpu_bytes, host_bytes = Sizing.of(layout, settings), settings.gpu_bytes, settings.host_bytes
    resident = sizing.resident()
    whole_request = resident.request_gpu_bytes
    if gpu_bytes is None:
        free = available_bytes(device)
        spare = free // 4 if device.type == "cpu" else max(free - _ACTIVATION_BYTES, free // 2)
        wanted = sizing.request_gpu_bytes if settings.offload == "always" else whole_request
        gpu_bytes = min(sizing.shared_bytes + settings.max_requests * wanted, spare)
    # On the host, a request's pages and room for its snapshots: a few states, each smaller than a line.
    one = 2 * whole_request + 4 * max(sizing.line_bytes, layout.host_page_bytes)
    if host_bytes is None:
        host_bytes = min(max(_USUAL_HOST_BYTES, one), available_host_bytes() // 2)
    if settings.offload != "auto":
        requests = _requests_worth(sizing, gpu_bytes)
    elif min(sizing.limits(gpu_bytes, host_bytes).values()) < resident.limits(gpu_bytes)["gpu"]:
        requests = _requests_worth(resident, gpu_bytes)  # Further lines would only crowd out whole requests.
    else:
        requests = max(_requests_worth(way, gpu_bytes) for way in (sizing, resident))
    requests = min(requests, settings.max_requests)
    if settings.host_bytes is None:
        host_bytes = min((requests + 1) * one, host_bytes)
    return structs.replace(settings, max_requests=requests, gpu_bytes=gpu_bytes, host_bytes=host_bytes)


def _requests_worth(sizing: Sizing, gpu_bytes: int) -> int:
    """A request's fixed state is paid for whether or not it runs.

    Beyond as many longest requests as fit, shorter ones may take a quarter of the budget, so long as one
    longest request still fits.
    """
    geometry = sizing.geometry
    longest = geometry.arena_bytes(geometry.table_pages, geometry.offloads)
    beside_longest = (gpu_bytes - sizing.shared_bytes - longest) // (sizing.request_gpu_bytes - longest)
    short = min(gpu_bytes // 4 // sizing.line_bytes, beside_longest)
    return max(sizing.limits(gpu_bytes)["gpu"], short, 1)
