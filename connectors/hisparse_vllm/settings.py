"""What a user puts in `kv_connector_extra_config`."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from hisparse.errors import ConfigError
from hisparse.offload.guest.plan import GuestSettings
from hisparse.traces.guest import Recording
from hisparse.transport.settings import TransferSettings

_UNTESTED_VERIFY_ROWS = 0.01


class StagedTransfers(TransferSettings, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A direct READ would have NIXL register vLLM's pool, whose mapping vLLM manages."""

    path: Literal["staged"] = "staged"
    decode_ranks: Annotated[int, Meta(ge=1, le=64)] | None = None


class Settings(GuestSettings, frozen=True, forbid_unknown_fields=True):
    transfer: StagedTransfers = StagedTransfers()
    remember: bool = False
    explain: bool = False
    record: Recording | None = None
    try_untested_vllm: bool = False

    def __post_init__(self) -> None:
        if self.try_untested_vllm and not self.verify_rows:
            raise ValueError("try_untested_vllm needs the self-check, so verify_rows cannot be 0")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Settings":
        transfer = values.get("transfer", {})
        # vLLM logs its whole config, so the secret can come from the environment.
        if isinstance(transfer, Mapping) and (secret := os.environ.get("HISPARSE_PEER_SECRET")):
            values = {**values, "transfer": {"secret": secret, **transfer}}
        if values.get("try_untested_vllm"):
            values = {"verify_rows": _UNTESTED_VERIFY_ROWS, **values}
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            known = ", ".join(cls.__struct_fields__)
            cause = str(error).replace("`$.", "`")
            raise ConfigError(f"kv_connector_extra_config: {cause} (the settings are {known})") from error
