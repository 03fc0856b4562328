"""The caches that the decode benchmark's memory allows."""

from msgspec import Struct

from hisparse.bench.decode.rig import SPARE_TOKENS
from hisparse.cache.sizing import Sizing
from hisparse.errors import CapacityError
from hisparse.layout.layout import Layout
from hisparse.offload.settings import CacheSettings, Offload, Policy
from hisparse.units import format_bytes

LIGHT_BATCHES = (1, 16)


class Budget(Struct, frozen=True):
    layout: Layout
    gpu_bytes: int
    host_bytes: int
    policy: Policy

    def largest(self, context: int, offload: Offload) -> tuple[CacheSettings, str]:
        """The cache with the largest batch that fits, and the pool that sets it."""
        sizing = self._sizing(context, offload, 1)
        limits = sizing.limits(self.gpu_bytes, self.host_bytes)
        if not limits[pool := min(limits, key=limits.__getitem__)]:
            size = format_bytes(sizing.least_gpu_bytes if pool == "gpu" else sizing.request_host_bytes)
            raise CapacityError(
                f"one request of {context:,} tokens needs {size} of the {pool} pool", pool, True
            )
        gpu_bytes = self.gpu_bytes if offload == "always" else None  # The slack goes to hot rows.
        return self._settings(context, offload, limits[pool], gpu_bytes), pool

    def light(self, context: int) -> tuple[CacheSettings, CacheSettings]:
        """Caches under "auto" and "never" that both keep the largest light batch resident."""
        batch = min(max(LIGHT_BATCHES), self.largest(context, "never")[0].max_requests)
        resident = self._sizing(context, "never", batch).least_gpu_bytes
        return self._settings(context, "auto", batch, resident), self._settings(context, "never", batch)

    def _settings(
        self, context: int, offload: Offload, batch: int, gpu_bytes: int | None = None
    ) -> CacheSettings:
        return CacheSettings(
            max_requests=batch,
            max_tokens=context + SPARE_TOKENS,
            offload=offload,
            gpu_bytes=gpu_bytes,
            policy=self.policy,
        )

    def _sizing(self, context: int, offload: Offload, batch: int) -> Sizing:
        return Sizing.of(self.layout, self._settings(context, offload, batch))
