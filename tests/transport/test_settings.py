"""Who may connect, and which settings are refused."""

import pytest

from hisparse.errors import ConfigError, RequestError, TransferError
from hisparse.transport.extents import Extents
from hisparse.transport.settings import TransferSettings
from tests.transport.support import noise


def test_a_peer_without_the_secret_neither_reads_nor_ends_a_lease(ends):
    exporter, stranger = ends(secret="ours", receiver={"secret": "theirs"})
    _, friend = ends(secret="ours")
    ticket, target = exporter.offer([Extents.of(noise(64))]), [Extents.of(noise(64))]
    with pytest.raises(TransferError, match="different secrets"):
        stranger.pull(ticket, target).wait()
    friend.pull(ticket, target).wait()


def test_only_listed_peers_are_allowed(ends):
    default = TransferSettings()
    listed = TransferSettings(allowed_peers=("192.0.2.0/28", "Prefill-0"), secret="hidden")
    hosts = [
        "127.0.0.1",
        "::1",
        "localhost",
        "192.0.2.15",
        "192.0.2.16",
        "prefill-0",
        "127.1",
        "192.0.2.0/28",
    ]
    assert [host for host in hosts if default.allows(host)] == hosts[:3]
    assert [host for host in hosts if listed.allows(host)] == ["192.0.2.15", "prefill-0"]
    assert "hidden" not in repr(listed)
    exporter, importer = ends(receiver={"allowed_peers": ("127.0.0.2",)})
    with pytest.raises(RequestError, match="not among the allowed peers"):
        importer.pull(exporter.offer([]), [])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"host": "0.0.0.0", "secret": "s"}, "an address that peers can reach"),
        ({"allowed_peers": ("192.0.2.0/24",)}, "need a shared secret"),
        ({"allowed_peers": ("a b",)}, "not an address"),
        ({"chunk_bytes": 5000}, "multiple of 4096"),
        ({"timeout_seconds": float("nan")}, "timeout_seconds"),
        ({"path": "fast"}, "auto, staged, direct"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        TransferSettings(**options)
