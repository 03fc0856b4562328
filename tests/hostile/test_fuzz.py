"""A damaged input is read as something valid, or refused with one of our errors."""

import io
import json
import shutil
import socket
import struct
import sys
import zipfile

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from prometheus_client.core import Metric

from hisparse import CacheSettings, CheckpointError, ConfigError, TransferError
from hisparse.checkpoint.shards import INDEX
from hisparse.checkpoint.tokenizer import load_tokenizer
from hisparse.engine.prompts import read_prompts
from hisparse.engine.source import ModelSource
from hisparse.layout.builder import build_layout, load_layout
from hisparse.layout.config import load_config
from hisparse.metrics.dashboard.reading import MAX_LABEL_CHARACTERS, Reading
from hisparse.models.deepseek_v4.config import AttentionConfig, BodyConfig
from hisparse.models.deepseek_v4.random_checkpoint import SMALL_MODEL
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.planner.capacity import make_plan
from hisparse.planner.costs import CostFlags, gather_costs
from hisparse.server.protocol import ApiError, CompletionRequest, TransferParams
from hisparse.traces.replies import load_traces
from hisparse.transport import wire
from hisparse.transport.deadline import Deadline
from tests.hostile.fuzzing import accepted_or_refused, changed_bytes, changed_values, examples
from tests.support import ROOT, SMALL_GLM, TINY_MODEL, sglang_reply, small_layout, write_model

CPU = torch.device("cpu")
YARN = SMALL_MODEL["rope_scaling"] | {"beta_fast": 32, "beta_slow": 1, "truncate": True}
CONFIGS = [
    SMALL_MODEL | {"hisparse_preset": 1, "rope_scaling": YARN, "compress_rope_theta": 9, "hc_mult": 4},
    SMALL_MODEL | {"rope_scaling": None, "original_seq_len": 9, "rope_factor": 2, "beta_fast": 9, "dim": 256},
    SMALL_MODEL
    | {
        "qk_rope_head_dim": None,
        "partial_rotary_factor": 0.125,
        "compress_ratios": [],
        "layer_types": ["compressed_sparse_attention"] * 4,
        "mlp_layer_types": ["moe"] * 4,
        "compress_rates": {"compressed_sparse_attention": 4},
        "rope_parameters": {"main": {"rope_theta": 9}, "compress": YARN | {"rope_theta": 9}},
    },
    SMALL_GLM,
    SMALL_GLM
    | {"indexer_types": None, "index_topk_pattern": None, "index_topk_freq": 2, "index_skip_topk_offset": 2},
]


def encoded(value):
    return json.dumps(value).encode()


def changed_json(valid):
    return changed_values(valid).map(encoded) | changed_bytes(encoded(valid))


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "compress_ratios": [4], "n_routed_experts": 2}
    return write_model(tmp_path_factory.mktemp("fuzz") / "toy", True, **TINY_MODEL | sizes)


def read_config(path):
    layout = build_layout(config := load_config(path))
    assert make_plan(layout, CacheSettings(max_requests=1, max_tokens=1)).gpu_bytes_resident > 0
    BodyConfig.of(config)
    RopeTables.build(AttentionConfig.of(config), 2, CPU)


@examples(300)
@given(content=st.one_of(*map(changed_json, CONFIGS)))
def test_a_config(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with accepted_or_refused():
        read_config(tmp_path)


@pytest.mark.parametrize("key", ["model_type", "rope_scaling"])
def test_a_config_nested_almost_too_deeply_to_parse(tmp_path, key):
    for depth in range(sys.getrecursionlimit() - 150, sys.getrecursionlimit()):
        nested = '{"type":' * depth + "1" + "}" * depth
        (tmp_path / "config.json").write_text(json.dumps(SMALL_MODEL)[:-1] + f', "{key}": {nested}}}')
        with pytest.raises(ConfigError):
            read_config(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", INDEX, "shard"])
def test_a_file_of_a_checkpoint(one_layer, tmp_path, name):
    folder = shutil.copytree(one_layer, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    if name == "shard":
        path = folder / "model-00002-of-00002.safetensors"
        end = 8 + int.from_bytes((valid := path.read_bytes())[:8], "little")
        headers = changed_json(json.loads(valid[8:end])).map(lambda text: struct.pack("<Q", len(text)) + text)
        contents = (headers | changed_bytes(valid[:end])).map(lambda start: start + valid[end:])
    else:
        valid = json.loads((path := folder / name).read_text())
        if name == "tokenizer.json":  # Or else nearly every change would fall in the vocabulary.
            valid["model"] |= {"vocab": {"a": 2, "b": 3, "ab": 4}, "merges": [["a", "b"]]}
        contents = changed_json(valid)

    @examples(60)
    @given(contents)
    def load(content):
        path.unlink()  # The last example's may still be mapped.
        path.write_bytes(content)
        with accepted_or_refused():
            source = ModelSource.open(folder)
            assert all(0 <= token < source.vocabulary.size for token in source.vocabulary.encode("ab é"))
            assert isinstance(source.vocabulary.decode([0, 2, 4, 257]), str)
            if name in ("config.json", INDEX, "shard"):
                source.load(torch.float32, CPU, 8)

    load()


def test_a_tokenizer_that_makes_its_library_panic(tmp_path):
    model = {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": ["a a"], "continuing_subword_prefix": "###"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    with pytest.raises(CheckpointError, match="not a valid tokenizer"):
        load_tokenizer(tmp_path)


def test_a_prompts_file(one_layer, tmp_path):
    vocabulary = ModelSource.open(one_layer).vocabulary
    lines = changed_json({"prompt": [1, 2], "id": 1}) | changed_json({"prompt": "é"})

    @examples(120)
    @given(st.lists(lines, min_size=1, max_size=2))
    def read(lines):
        (tmp_path / "p.jsonl").write_bytes(b"\n".join(lines))
        with accepted_or_refused():
            for _, prompt in read_prompts(tmp_path / "p.jsonl"):
                tokens = vocabulary.encode(prompt)
                assert tokens and all(type(token) is int and 0 <= token < 258 for token in tokens)

    read()


@examples(100)
@given(parts=st.lists(st.sampled_from(["\n", "\r", " ", "\t", '{"prompt": "\u2028"}\r', '{"prompt": 1} \n'])))
def test_prompts_have_the_line_numbers_of_an_editor(tmp_path, parts):
    (path := tmp_path / "p.jsonl").write_bytes("".join(parts).encode())
    with path.open(encoding="utf-8") as file:
        expected = [f"{path}, line {number}" for number, line in enumerate(file, 1) if "prompt" in line]
    assert [place for place, _ in read_prompts(path)] == expected


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def archive(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as opened:
        for name, content in members.items():
            opened.writestr(zipfile.ZipInfo(f"{name}.npy"), content, compression)
    return file.getvalue()


ARRAYS = {"version": npy(1), "topk": npy([[[0, 1]], [[2, -1]]]), "rows": npy([2, 3])}
TRACES = st.one_of(
    changed_bytes(archive(ARRAYS)),
    changed_bytes(archive(ARRAYS, zipfile.ZIP_DEFLATED)),
    # With right checksums, so that the damage gets past the archive.
    *(
        changed_bytes(ARRAYS[name]).map(lambda new, name=name: archive(ARRAYS | {name: new}))
        for name in ARRAYS
    ),
    changed_json(sglang_reply(prompt=40, new=2)[0]),
)


@pytest.mark.filterwarnings("ignore")  # numpy's, about the headers.
@examples(300)
@given(content=TRACES)
def test_a_trace_or_a_reply(tmp_path, content):
    (tmp_path / "trace").write_bytes(content)
    with accepted_or_refused():
        for trace in load_traces(str(tmp_path / "trace"), small_layout()):
            assert trace.rows.tolist() == sorted(trace.rows.tolist())
            for step, rows in zip(trace.topk.tolist(), trace.rows.tolist(), strict=True):
                for selected in ([row for row in layer if row != -1] for layer in step):
                    assert len(set(selected)) == len(selected) and all(0 <= row < rows for row in selected)


@pytest.mark.parametrize("name", ["swap", "decode"])
def test_a_benchmark_result(tmp_path, name):
    valid, layout = (
        json.loads((ROOT / f"docs/results/{name}.json").read_text()),
        load_layout("deepseek-v4-flash"),
    )
    valid["points"] = valid["points"][: 4 if name == "swap" else None]

    @examples(100)
    @given(changed_values(valid) | changed_values(valid["points"]).map(lambda new: valid | {"points": new}))
    def read(result):
        (tmp_path / "result.json").write_bytes(encoded(result))
        with accepted_or_refused():
            costs = gather_costs(layout, [tmp_path / "result.json"], CostFlags())
            assert 0 < costs.step.milliseconds(layout, 4096, 2, costs.fetch[0].microseconds(9, 9)) < np.inf

    read()


MESSAGES = [
    wire.Greeting(b"n" * 16),
    wire.Claim(b"p", b"n" * 16, "worker", "lease", {"dtype": "a"}, b"l", [(0, 9)], 4096, True),
    wire.Grant(b"p", b"n", b"m", 64, -1, 4, 4096, True),
    wire.Refusal("no"),
    wire.Chunk(1, 9),
    wire.Done([1, 2]),
]


def frame(body):
    return struct.pack("!4sHI", b"HSPS", 1, len(body)) + body


def changed_frames(message):
    body = msgspec.msgpack.encode(message)
    nested = bytes([body[0] + 1]) + body[1:] + b"\xa1x" + b"\x91" * 50_000
    return changed_bytes(frame(body)) | changed_bytes(body).map(frame) | st.just(frame(nested))


@pytest.fixture(scope="module")
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@examples(250)
@given(content=st.one_of(*map(changed_frames, MESSAGES)))
def test_a_message_of_the_side_channel(listener, content):
    with socket.create_connection(listener.getsockname()) as sender, listener.accept()[0] as connection:
        sender.sendall(content)
        sender.shutdown(socket.SHUT_WR)
        try:
            message = wire.Channel(connection, Deadline(60)).receive(wire.Message)
        except TransferError as error:
            assert error.fault in ("protocol", "connection", "refused") and "\n" not in str(error)
        else:
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message)) == message


TICKET = wire.Ticket("127.0.0.1", 5000, "worker", "lease")
PARAMS = msgspec.to_builtins(TransferParams.of(TICKET))


@examples(100)
@given(params=changed_json(PARAMS))
@example(params=encoded(PARAMS))
def test_the_ticket_of_a_completion_request(params):
    """It is only parsed: nothing connects to the host that it names."""
    try:
        asked = CompletionRequest.parse(b'{"prompt": [1], "kv_transfer_params": %s}' % params)
        ticket = asked.kv_transfer_params.ticket()
    except ApiError as error:
        assert error.status == 400 and len(msgspec.json.encode(error.body)) < 2000
        assert params != encoded(PARAMS)
    else:
        assert (ticket is not None) == asked.kv_transfer_params.do_remote_prefill
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(ticket), type=wire.Ticket | None) == ticket
        assert ticket == TICKET or params != encoded(PARAMS)


def scrape(samples):
    family = Metric("scrape", "", "untyped")
    for sample in samples:
        family.add_sample(*sample)
    return Reading.of([family], 0)


TIMES = "time_per_token_seconds"
NAMES = [f"hisparse_{TIMES}_bucket", "vllm:inter_token_latency_seconds_bucket"]
NAMES += ["hisparse_worker_info", "vllm:prompt_tokens_by_source_total", "hisparse_", "other"]
BOUNDS = st.sampled_from(["0", "0.1", "0.10", "2", "+Inf", "1e999", "-1", "1e30", "", "é" * 300])
LABELS = st.dictionaries(st.sampled_from(["layer", "role", "source", "model_name"]), BOUNDS, max_size=2)
COUNTS = st.sampled_from([0, 1, 7, 9e29]) | st.floats(allow_subnormal=False)


@examples(200)
@given(
    st.lists(
        st.tuples(st.sampled_from(NAMES), LABELS, COUNTS)
        | st.tuples(st.sampled_from(NAMES[:2]), st.fixed_dictionaries({"le": BOUNDS}), COUNTS),
        max_size=6,
    )
)
def test_the_samples_of_a_scrape(samples):
    with accepted_or_refused():
        reading = scrape(samples)
        assert len(reading.about) <= 2 * MAX_LABEL_CHARACTERS + 3 and reading.follows(reading)
        for own in reading.values.values():
            assert all(len(key) <= MAX_LABEL_CHARACTERS and 0 <= value < np.inf for key, value in own.items())
        for share in (0.5, 0.99):
            assert (found := reading.quantile(TIMES, share)) is None or np.isfinite(found)


@pytest.mark.parametrize(
    "buckets", [{"-Inf": 1}, {"-Inf": 0, "1": 1}, {"1e308": 9e29}, {"1": 0, "2": 5e-324}], ids=str
)
def test_a_histogram_at_the_limits_of_floats(buckets):
    with accepted_or_refused():
        found = scrape((NAMES[0], {"le": le}, count) for le, count in buckets.items()).quantile(TIMES, 0.5)
        assert found is None or np.isfinite(found)


@examples(60)
@given(st.lists(st.floats(0.001, 20), min_size=1, max_size=9), st.sampled_from([0.5, 0.99]))
def test_a_quantile_lies_in_the_bucket_of_the_true_one(times, share):
    bounds = [10, 0.5, np.inf, 2]  # Out of order, as numbers and as text.
    reading = scrape((NAMES[0], {"le": str(le)}, sum(time <= le for time in times)) for le in bounds)
    true = np.quantile(times, share, method="inverted_cdf")
    low, high = max(le for le in [0, *bounds] if le < true), min(le for le in bounds if le >= true)
    assert low <= reading.quantile(TIMES, share) <= min(high, 10)
