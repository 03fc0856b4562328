"""What a user puts in `kv_connector_extra_config`."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from hisparse.errors import ConfigError
from hisparse.offload.guest.plan import GuestSettings
from hisparse.transport.settings import TransferSettings


class StagedTransfers(TransferSettings, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A direct READ would have NIXL register vLLM's pool, whose mapping vLLM manages."""

    path: Literal["staged"] = "staged"


class Settings(GuestSettings, frozen=True, forbid_unknown_fields=True):
    transfer: StagedTransfers = StagedTransfers()

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Settings":
        transfer = values.get("transfer", {})
        # vLLM logs its whole config, so the secret can come from the environment.
        if isinstance(transfer, Mapping) and (secret := os.environ.get("HISPARSE_PEER_SECRET")):
            values = {**values, "transfer": {"secret": secret, **transfer}}
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            known = ", ".join(cls.__struct_fields__)
            cause = str(error).replace("`$.", "`")
            raise ConfigError(f"kv_connector_extra_config: {cause} (the settings are {known})") from error
