"""Writes data/ from the hisparse that is importable. It was run on commit 9b04d42, which is release 0.1.0:

    cd RELEASE && PYTHONPATH=.:connectors python CHECKOUT/tests/released/record.py

Its imports are those of that commit. Never run it to make a test pass: the data is what users have.
"""

import contextlib
import importlib
import json
import re
import shutil
import socket
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import surface
from hisparse.analysis import trace

import hisparse
from hisparse.cache import shipping
from hisparse.cli import bench_decode
from hisparse.cli.main import main
from hisparse.engine.identity import request_label
from hisparse.transport import wire
from hisparse.transport.deadline import Deadline
from tests.support import TINY_MODEL, small_layout, write_model

RELEASE, DATA = Path(hisparse.__file__).parent.parent, Path(__file__).parent / "data"
CALLED = """CacheSettings Engine EngineSettings KVManager Sampling Ticket TransferSettings is_decode_batch
    load_layout enable disable EngineCollector"""
# What the release's docs describe. Every field of an owner that is marked * is added.
MEMBERS = {
    "Engine": "generate submit step abort status metrics decline revoke unfinished cache __enter__ __exit__",
    "KVManager": """admit refusal begin_step layer rollback release save drop length stats corrupted close
        failure __enter__ __exit__""",
    "Layout": "only row_format",
    "LayerCache": """append select append_keys select_top_k read gather append_window history keys
        compressor_state key_compressor_state""",
    "RowStore": "flashmla_view wrap",
    "Step": "positions is_decode shape.requests shape.tokens shape.queries tokens.line",
    "Completion": "* fetched_rows",
    "Metrics": "* link.fetch_wait_seconds",
    "Engine.status()": "*",
    "KVManager.stats()": "* link.host_to_device_bytes link.device_to_host_bytes checks.checked checks.wrong",
    "KVManager.stats().pools[]": "*",
    "KVManager.stats().reads[]": "* miss_rate",
    "CacheSettings": "*",
    "EngineSettings": "*",
    "TransferSettings": "*",
    "Sampling": "*",
    "Ticket": "*",
    "CapacityError": "pool permanent missing_bytes",
    "TransferError": "fault",
}


def record_api():
    docs = "\n".join(path.read_text() for path in [RELEASE / "README.md", *sorted(RELEASE.glob("docs/*.md"))])
    names = [
        f"{m}.{n}" for m in ("hisparse", "hisparse_transformers") for n in importlib.import_module(m).__all__
    ]
    names += [
        ".".join(found) for found in re.findall(r"^from (hisparse\S*) import (\w+)$", docs, re.MULTILINE)
    ]
    settings = hisparse.EngineSettings(max_context=512, offload="always", device="cpu")
    with hisparse.Engine(write_model(Path("model"), False, **TINY_MODEL), settings) as engine:
        members, owners = {}, surface.live_objects(engine)
        for owner, listed in MEMBERS.items():
            fields = getattr(owners[owner], "__struct_fields__", ())
            for path in listed.replace("*", " ".join(fields)).split():
                members[f"{owner}: {path}"] = surface.member(owners[owner], path)
        parts = {
            "exports": {
                n: surface.export(surface.imported(n), n.split(".")[-1] in CALLED.split()) for n in names
            },
            "members": members,
            "commands": surface.commands(),
            "routes": surface.routes(engine),
            "metrics": surface.metrics(engine),
            "vllm": surface.vllm_keys(),
        }
    for part, entries in parts.items():
        write_entries(DATA / "api" / f"{part}.json", entries)


def record_trace():
    topk = np.array([[[2, 0, -1], [1, -1, -1]], [[3, 1, 0], [0, 2, 69999]]], np.int32)
    trace.save_trace(trace.Trace(topk, np.array([3, 70000])), DATA / "trace.npz")


def record_layouts():
    shutil.copytree(RELEASE / "layouts", DATA / "presets", dirs_exist_ok=True)
    names = sorted(path.stem for path in (DATA / "presets").iterdir())
    write_entries(
        DATA / "layouts.json", {name: msgspec.to_builtins(hisparse.load_layout(name)) for name in names}
    )


def record_results():
    config = json.loads(Path("model/config.json").read_text()) | {"index_topk": 16, "num_experts_per_tok": 2}
    Path("config.json").write_text(json.dumps(config))
    topk = (2 * np.arange(100)[:, None, None] + np.arange(16)).repeat(2, 1)
    np.savez("trace.npz", topk=topk, rows=np.full(100, 256))
    commands = {
        "swap": "--pool-gib 0.05 --batch 1 --batch 2",
        "decode": "config.json --trace trace.npz --context 2K --gpu-gib 0.0008 --host-gib 0.02 --experts 4",
        "transfer": "--context 2K --layers 3 --repeats 1 --steps 2",
    }
    with mock.patch.object(bench_decode, "DecodeSettings", partial(bench_decode.DecodeSettings, samples=3)):
        for name, flags in commands.items():
            with open(DATA / f"{name}.json", "w") as file, contextlib.redirect_stdout(file):
                assert main(["bench", name, *flags.split(), "--device", "cpu", "--json"]) == 0


def record_wire():
    nonces = bytes(range(16)), bytes(range(16, 32))
    claim = wire.Claim(
        proof=wire.proof("secret", wire.Claim, *nonces),
        nonce=nonces[1],
        worker="worker",
        lease="lease",
        identity=shipping.describe(small_layout(kv_format="fp8")),
        label=request_label([5, 6, 7], hisparse.Sampling(temperature=0.5, top_p=0.9, seed=3)),
        wanted=[(0, 4096), (512, 1 << 33)],
        chunk_bytes=1 << 16,
        checksums=True,
    )
    proof = wire.proof("secret", wire.Grant, *nonces)
    messages = {
        "greeting": wire.Greeting(nonces[0]),
        "claim": claim,
        "decline": msgspec.structs.replace(claim, wanted=None, label=b"", identity={}),
        "grant": wire.Grant(proof, b"\x07\0\0\0", b"agent", 1 << 40, -1, 4, 1 << 20, False),
        "refusal": wire.Refusal("the lease has expired"),
        "chunk": wire.Chunk(3, 12345),
        "ack": wire.Ack(),
        "done": wire.Done([1, -(1 << 62)]),
        "done-unchecked": wire.Done(),
    }
    (DATA / "wire").mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name, message in messages.items():
            with socket.create_connection(listener.getsockname()) as sender:
                wire.Channel(sender, Deadline(10)).send(message)
            with listener.accept()[0] as receiver, receiver.makefile("rb") as stream:
                (DATA / "wire" / f"{name}.bin").write_bytes(stream.read())
    (DATA / "ticket.json").write_bytes(msgspec.json.encode(wire.Ticket("127.0.0.1", 5600, "worker", "lease")))


def write_entries(path, entries):
    """An entry a line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for record in (record_api, record_trace, record_layouts, record_results, record_wire):
            record()
