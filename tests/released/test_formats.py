"""Files and messages that release 0.1.0 wrote. record.py shows what went into them."""

import json
import socket
from pathlib import Path

import msgspec
import pytest

from hisparse import Sampling, Ticket, TransferError, load_layout
from hisparse.bench.transfer.bench import TransferResult
from hisparse.cache import shipping
from hisparse.engine.identity import request_label
from hisparse.planner.costs import CostFlags, gather_costs
from hisparse.results.decode import DecodeResult
from hisparse.results.swap import SwapResult
from hisparse.traces.trace import load_trace
from hisparse.transport import wire
from hisparse.transport.deadline import Deadline
from tests.support import small_layout

DATA = Path(__file__).parent / "data"
NONCES = bytes(range(16)), bytes(range(16, 32))


def assert_holds(new, old, place=""):
    """`new` has all of `old`, and maybe more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{place}.{key} is lost"
            assert_holds(new[key], value, f"{place}.{key}")
    elif isinstance(old, list):
        for number, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{place}[{number}]")
    else:
        assert new == old, place


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def read_whole(name, kind):
    text = (DATA / name).read_text()
    assert_holds(as_json(value := msgspec.json.decode(text, type=kind)), json.loads(text))
    return value


def test_a_trace():
    trace = load_trace(DATA / "trace.npz")
    assert trace.topk.tolist() == [[[2, 0, -1], [1, -1, -1]], [[3, 1, 0], [0, 2, 69999]]]
    assert trace.rows.tolist() == [3, 70000] and trace.ranked


@pytest.mark.parametrize(
    ("name", "layers", "top_k", "row_bytes"),
    [
        ("deepseek-v4-flash", 43, 512, 584),
        ("deepseek-v4-pro", 61, 1024, 584),
        ("deepseek-v3.2", 61, 2048, 656),
        ("glm-5.1", 78, 2048, 656),
        ("glm-5.2", 78, 2048, 656),
    ],
)
def test_a_copy_of_a_preset_and_its_name_give_the_released_layout(name, layers, top_k, row_bytes):
    old = json.loads((DATA / "layouts.json").read_text())[name]
    for layout in (load_layout(DATA / "presets" / f"{name}.json"), load_layout(name)):
        assert (len(layout.layers), layout.top_k, layout.row_format.row_bytes) == (layers, top_k, row_bytes)
        assert_holds(as_json(layout) | {"name": name}, old)


def test_a_swap_result():
    result = read_whole("swap.json", SwapResult)
    first = result.points[0]
    assert (result.version, result.device, len(result.points)) == (1, "CPU", 12)
    assert (first.model, first.top_k, first.batch, first.miss_rate) == ("deepseek-v4-flash", 512, 1, 26 / 512)
    assert (round(first.ours.median), first.sglang) == (2933, None)


def test_a_decode_result():
    result = read_whole("decode.json", DecodeResult)
    (pair,) = result.comparisons
    assert (result.version, result.settings.contexts, len(result.points)) == (1, (2048,), 9)
    assert (pair.resident.batch, pair.offloaded.batch, round(pair.resident.step.median)) == (5, 7, 76143)
    assert (result.lru.miss_rate, [*result.auto_over_never]) == (0.125, [1, 5])
    assert (result.resident_step[0].name, result.resident_step[0].bytes) == ("indexer", 105160)


def test_a_transfer_result():
    result = read_whole("transfer.json", TransferResult)
    assert (result.version, result.layers, result.bytes, result.decode.requests) == (1, 3, 650112, 2)
    assert (round(result.routes["staged"].ms, 2), result.routes["auto"].path) == (22.53, "direct")


def test_the_planner_takes_its_costs_from_the_results():
    files = [DATA / "swap.json", DATA / "decode.json"]
    costs = gather_costs(load_layout("deepseek-v4-flash"), files, CostFlags())
    assert costs.sources == [
        f"Fetch costs are fitted to {files[0]}, from CPU.",
        f"Step costs are fitted to {files[1]}, from config.json on CPU.",
    ]


def test_a_ticket():
    assert read_whole("ticket.json", Ticket) == Ticket("127.0.0.1", 5600, "worker", "lease")


@pytest.fixture
def peer():
    """Today's channel, and the bare socket at its other end."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), 10) as theirs,
        listener.accept()[0] as ours,
    ):
        yield wire.Channel(ours, Deadline(10)), theirs


def todays_messages():
    """Proofs, the label and the identity are computed as a worker would, so they must come out the same."""
    claim = wire.Claim(
        proof=wire.proof("secret", wire.Claim, *NONCES),
        nonce=NONCES[1],
        worker="worker",
        lease="lease",
        identity=shipping.describe(small_layout(kv_format="fp8")),
        label=request_label([5, 6, 7], Sampling(temperature=0.5, top_p=0.9, seed=3)),
        wanted=[(0, 4096), (512, 1 << 33)],
        chunk_bytes=1 << 16,
        checksums=True,
    )
    grant = wire.Grant(
        proof=wire.proof("secret", wire.Grant, *NONCES),
        note=b"\x07\0\0\0",
        metadata=b"agent",
        address=1 << 40,
        gpu=-1,
        slots=4,
        slot_bytes=1 << 20,
        checksums=False,
    )
    return {
        "greeting": wire.Greeting(nonce=NONCES[0]),
        "claim": claim,
        "decline": msgspec.structs.replace(claim, wanted=None, label=b"", identity={}),
        "grant": grant,
        "refusal": wire.Refusal(reason="the lease has expired"),
        "chunk": wire.Chunk(slot=3, size=12345),
        "ack": wire.Ack(),
        "done": wire.Done(checksums=[1, -(1 << 62)]),
        "done-unchecked": wire.Done(),
    }


@pytest.mark.parametrize("name", todays_messages())
def test_a_message_of_a_released_peer_is_read(peer, name):
    (channel, theirs), expected = peer, todays_messages()[name]
    theirs.sendall((DATA / "wire" / f"{name}.bin").read_bytes())
    if name == "refusal":
        with pytest.raises(TransferError, match="the peer refused: the lease has expired"):
            channel.receive(wire.Grant)
    else:
        assert channel.receive(type(expected)) == expected


@pytest.mark.parametrize("name", todays_messages())
def test_a_released_peer_finds_all_that_it_expects_in_a_message(peer, name):
    (channel, theirs), old = peer, (DATA / "wire" / f"{name}.bin").read_bytes()
    channel.send(todays_messages()[name])
    with theirs.makefile("rb") as stream:
        assert stream.read(6) == old[:6] == b"HSPS\0\1"
        body = stream.read(int.from_bytes(stream.read(4), "big"))
    assert_holds(msgspec.msgpack.decode(body), msgspec.msgpack.decode(old[10:]))
