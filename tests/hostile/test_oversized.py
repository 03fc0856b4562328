"""Files that would take all memory, or for ever, if they were believed. Each command runs under real caps."""

import io
import json
import os
import shutil
import struct
import zipfile

import numpy as np
import pytest

from hisparse.checkpoint.shards import INDEX
from hisparse.units import GIB, MIB
from tests.hostile.capped import capped_commands
from tests.support import ROOT, assert_one_line

FLASH = "deepseek-v4-flash"


@pytest.fixture(scope="module")
def capped():
    with capped_commands() as run:
        yield run


@pytest.fixture
def refused(capped, tmp_path):
    def refused(cause, *arguments):
        status, _, error = outcome = capped(*arguments)
        assert status == 1 and len(error) < 3000, (status, error[-1000:])
        assert_one_line(outcome, cause)

    yield refused
    shutil.rmtree(tmp_path)  # Pytest would keep the large files.


@pytest.fixture
def model(toy, tmp_path):
    return shutil.copytree(toy, tmp_path / "model")


def generate(model):
    return "generate", model, "--prompt", "a", "--max-tokens", 1


def sparse(path, size, start=b""):
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def change_config(model, **changes):
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))


def without_weights(model):
    for path in model.glob("model*"):
        path.unlink()
    return model


def write_shard(path, header, payload_bytes=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    sparse(path, 8 + len(text) + payload_bytes, struct.pack("<Q", len(text)) + text)


def npy_header(shape, descr="<i4"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue()


def write_archive(path, compression=zipfile.ZIP_DEFLATED, **arrays):
    """Each array is its first bytes, and how many zeros follow."""
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        for name, (start, zeros) in arrays.items():
            with archive.open(f"{name}.npy", "w") as file:
                file.write(start)
                for first in range(0, zeros, MIB):
                    file.write(bytes(min(MIB, zeros - first)))
    return path


def rows_array(steps, rows=9):
    return npy_header((steps,)) + np.full(steps, rows, "<i4").tobytes(), 0


def test_good_input_passes_under_the_caps(capped, toy, tmp_path):
    assert capped(*generate(toy))[0] == 0
    trace = write_archive(tmp_path / "t.npz", topk=(npy_header((2, 1, 1)), 8), rows=rows_array(2))
    assert capped("replay", trace)[0] == 0


def test_a_host_pool_beyond_the_address_space_is_refused(refused, toy):
    refused("the host pool needs 1.0 GiB", *generate(toy), "--host-gib", 1, "--offload", "always")


@pytest.mark.parametrize("kind", ["pipe", "folder", "endless", "huge"])
@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "generation_config.json", "tokenizer.json", INDEX),
        *("model-00002-of-00005.safetensors", "prompts.jsonl", "trace.npz", "reply.json", "costs.json"),
    ],
)
def test_something_else_in_place_of_a_file(refused, model, name, kind):
    (path := model / name).unlink(missing_ok=True)
    {
        "pipe": lambda: os.mkfifo(path),
        "folder": path.mkdir,
        "endless": lambda: path.symlink_to("/dev/zero"),
        "huge": lambda: sparse(path, 300 * GIB),
    }[kind]()
    commands = {
        "config.json": ("plan", path, "--context", 9),
        "prompts.jsonl": ("generate", model, "--prompts", path),
        "trace.npz": ("replay", path),
        "reply.json": ("replay", path),
        "costs.json": ("plan", FLASH, "--trace", "sample", "--costs", path),
    }
    refused(name, *commands.get(name, generate(model)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "x" * 10**6}, "is not supported"),
        ({"num_attention_heads": 1 << 20, "q_lora_rank": 1 << 20, "vocab_size": 1 << 20}, "has shape"),
        (
            {"num_hidden_layers": 1024, "compress_ratios": [4] * 1024, "n_routed_experts": 1 << 14},
            "limit of 1,048,576 tensors",
        ),
        (
            {
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 2,
                    "original_max_position_embeddings": 9,
                    "beta_fast": 5e-324,
                }
            },
            "beta_fast",
        ),
    ],
    ids=["long value", "wide", "deep", "tiny number"],
)
def test_huge_dimensions_in_a_small_config(refused, model, changes, cause):
    change_config(model, **changes)
    refused(cause, *generate(model))


@pytest.mark.parametrize("name", [INDEX, "tokenizer.json"])
def test_json_of_millions_of_empty_values(refused, model, name):
    (model / name).write_bytes(b'{"model": {"vocab": [' + b"[]," * (20 * MIB) + b"[]]}}")
    refused("JSON values", *generate(model))


def test_a_shard_whose_name_claims_a_million_others(refused, model):
    write_shard(without_weights(model) / f"{'m' * 200}-00001-of-999999.safetensors", {})
    refused("00002-of-999999.safetensors is missing", *generate(model))


def test_a_shard_header_with_millions_of_axes(refused, model):
    write_shard(
        without_weights(model) / "model.safetensors",
        b'{"a":{"dtype":"U8","shape":[' + b"0," * (32 * MIB - 99) + b'0],"data_offsets":[0,0]}}',
    )
    refused("JSON values", *generate(model))


def test_a_shard_header_that_lies_about_its_tensor(refused, model):
    tensor = {"dtype": "F32", "shape": [1 << 20, 1 << 20], "data_offsets": [0, 1 << 42]}
    write_shard(without_weights(model) / "model.safetensors", {"embed.weight": tensor}, 16)
    refused("truncated", *generate(model))


def test_empty_stacks_of_experts_that_would_be_millions_of_tensors(refused, model):
    change_config(model, n_routed_experts=1 << 14)
    stack = {"dtype": "F32", "shape": [1 << 14, 0, 0], "data_offsets": [0, 0]}
    header = {f"layers.{layer}.mlp.experts.gate_up_proj": stack for layer in range(1000)}
    write_shard(without_weights(model) / "model.safetensors", header)
    refused("limit of 1,048,576 tensors", *generate(model))


def test_a_shard_of_very_many_tensors(refused, model):
    entries = (b'"%x":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}' % n for n in range(400_000))
    write_shard(without_weights(model) / "model.safetensors", b"{%s}" % b",".join(entries))
    refused("limit", *generate(model))


@pytest.mark.parametrize(
    ("start", "piece", "count", "end", "cause"),
    [
        (b"", b"\n", 80 * MIB, b"x", f"line {80 * MIB + 1}: not valid JSON"),
        (b"", b'{"prompt":[1]}\n', 6 * MIB, b"", "1,048,576 prompts"),
        (b'{"prompt":[', b"[],", 20 * MIB, b"[]]}", "line 1"),
        (b'{"prompt":"', b"a b ", 4 * MIB - 1, b'"}', "context of 65,536"),
        (b'{"prompt":"', b"a", 16 * MIB + 1, b'"}', "16,777,216 characters"),
        (b'{"prompt":[', b"9", MIB, b"]}", "line 1"),
        (b'{"prompt":', b"[", MIB, b"", "line 1"),
    ],
    ids=["blank lines", "many prompts", "empty lists", "long text", "longer text", "long number", "nesting"],
)
def test_an_oversized_prompts_file(refused, toy, tmp_path, start, piece, count, end, cause):
    (tmp_path / "p.jsonl").write_bytes(start + piece * count + end)
    refused(cause, "generate", toy, "--prompts", tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (lambda: {"topk": (npy_header((1024, 512, 512)), 8), "rows": rows_array(1024)}, "holds only"),
        (lambda: {"topk": (npy_header((256, 64, 64)), 4 * MIB), "rows": rows_array(2)}, "256 steps"),
        (lambda: {"topk": (npy_header((400, 512, 512)), 400 * MIB), "rows": rows_array(400)}, "row 0 twice"),
        (lambda: {"topk": (npy_header((1, 1, 9 * MIB)), 36 * MIB), "rows": rows_array(1)}, "a step"),
        (
            lambda: (
                dict.fromkeys(["rows"], (npy_header((17 * MIB,), "|u1"), 17 * MIB))
                | {"topk": (npy_header((17 * MIB, 1, 1), "|u1"), 17 * MIB)}
            ),
            "steps",
        ),
        (lambda: {"topk": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", MIB)}, "header of topk"),
    ],
    ids=["lying header", "mismatch", "zeros", "one huge step", "tiny steps", "huge header"],
)
def test_an_archive_that_expands_hugely(refused, tmp_path, arrays, cause):
    refused(cause, "replay", write_archive(tmp_path / "t.npz", **arrays()))


@pytest.mark.parametrize("compression", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_compression_that_zipfile_expands_all_at_once(refused, tmp_path, compression):
    arrays = {"topk": (npy_header((1, 1, 1)), 4), "rows": rows_array(1)}
    refused("compress", "replay", write_archive(tmp_path / "t.npz", compression, **arrays))


def test_an_archive_whose_directory_is_huge(refused, tmp_path):
    with sparse(tmp_path / "t.npz", 2 * GIB).open("ab") as file:
        file.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, 2 * GIB, 0, 0))
    refused("directory", "replay", tmp_path / "t.npz")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"a":' + b"[" * MIB, "not a reply"),
        (b'{"meta_info":{"prompt_tokens":%d,"completion_tokens":9,"indexer_topk":""}}' % 2**60, "holds 0"),
        ("[1]".encode("utf-16"), "not a reply"),
    ],
    ids=["nesting", "lying count", "small UTF-16"],
)
def test_a_reply_gets_no_more_memory_than_it_fills(refused, tmp_path, content, cause):
    (tmp_path / "reply.json").write_bytes(content)
    refused(cause, "replay", tmp_path / "reply.json")


@pytest.mark.long
@pytest.mark.parametrize("models", [1, 1200])
def test_a_benchmark_result_of_thousands_of_points(refused, tmp_path, models):
    result = json.loads((ROOT / "docs/results/swap.json").read_text())
    point = result["points"][0]
    result["points"] = [point | {"batch": 1 + n, "model": str(n % models)} for n in range(2400)]
    (tmp_path / "swap.json").write_text(json.dumps(result, separators=(",", ":")))
    refused("2,400 points", "plan", FLASH, "--trace", "sample", "--costs", tmp_path / "swap.json")
