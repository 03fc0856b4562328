"""The caches that the decode benchmark's memory allows."""

from msgspec import Struct, structs

from hisparse.bench.decode.rig import SPARE_TOKENS
from hisparse.cache.sizing import Sizing
from hisparse.errors import CapacityError
from hisparse.layout.layout import Layout
from hisparse.memory.headroom import available_host_bytes
from hisparse.offload.settings import CacheSettings, Offload, Policy
from hisparse.results.decode import DecodeSettings
from hisparse.units import GIB, format_bytes

LIGHT_BATCHES = (1, 16)
# Left free beside an eighth of the card's room, which is for what grows with the batch: logits, scores and
# the benchmark's own selections.
_FIXED_WORK_BYTES = 4 * GIB


class Budget(Struct, frozen=True):
    layout: Layout
    gpu_bytes: int
    host_bytes: int
    policy: Policy
    whole_card: bool = False

    @classmethod
    def of(cls, layout: Layout, settings: DecodeSettings, card_bytes: int | None) -> "Budget":
        """`card_bytes` is what the weights leave of a card that is to be filled, or else None."""
        most = available_host_bytes() * 4 // 5
        if card_bytes is None:
            return cls(layout, settings.gpu_bytes, settings.host_bytes or most, settings.policy)
        gpu_bytes = max(card_bytes * 7 // 8 - _FIXED_WORK_BYTES, 0)
        return cls(layout, gpu_bytes, min(settings.host_bytes or most, most), settings.policy, True)

    def applied_to(self, settings: DecodeSettings) -> DecodeSettings:
        sizes = {"gpu_bytes": self.gpu_bytes, "host_bytes": self.host_bytes} if self.whole_card else {}
        return structs.replace(settings, whole_card=self.whole_card, **sizes)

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
        # They exist at the same time, and a full card has no room beside the budget.
        each = structs.replace(self, gpu_bytes=self.gpu_bytes // 2) if self.whole_card else self
        batch = min(max(LIGHT_BATCHES), each.largest(context, "never")[0].max_requests)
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
