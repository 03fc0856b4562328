"""Traces that `generate` records, and those in SGLang's replies."""

import base64
import json

import numpy as np
import pytest

from hisparse.traces import replies, trace
from hisparse.traces.replies import load_traces
from hisparse.traces.trace import load_trace
from tests import oracle
from tests.support import (
    SMALL_GLM,
    SMALL_V4,
    TINY_MODEL,
    assert_one_line,
    random_tokens,
    sglang_reply,
    small_layout,
    write_model,
)

PROMPTS = [random_tokens(150), random_tokens(149, seed=1), random_tokens(20, seed=2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), **TINY_MODEL)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in PROMPTS))
    return folder


@pytest.fixture
def generate(run, folder):
    exact = ["--dtype", "float32", "--kv-format", "float32", "--ignore-eos", "--json"]
    return lambda *flags: run("generate", folder, "--prompts", folder / "prompts.jsonl", *exact, *flags)


@pytest.mark.long_except("always")
@pytest.mark.parametrize(("offload", "requests"), [("never", 3), ("always", 3), ("auto", 1)])
def test_a_recording_holds_what_transformers_selects_and_changes_no_token(
    generate, run, folder, tmp_path, device, offload, requests
):
    flags = ["--max-tokens", 10, "--offload", offload, "--max-requests", requests, "--device", device]
    status, out, error = generate(*flags, "--record-trace", tmp_path / "t.npz")
    assert status == 0 and "Recorded 10 of" in error, error
    assert out == generate(*flags)[1]
    reference, selections = oracle.load_reference(folder), []
    for name, module in reference.named_modules():
        if name.endswith(".indexer"):
            module.register_forward_hook(lambda _, inputs, rows: selections.append(rows[0, 149:].numpy()))
    oracle.reference_logits(reference, PROMPTS[0] + json.loads(out.split("\n")[0])["token_ids"][:-1])
    recorded = load_trace(tmp_path / "t.npz")
    assert np.sort(recorded.topk).tolist() == np.sort(np.stack(selections, 1)).tolist()
    if device.type == "cpu":  # Both are best first, but a GPU's rounding may swap close scores.
        assert recorded.topk.tolist() == np.stack(selections, 1).tolist()
    assert recorded.rows.tolist() == [37, 37, 38, 38, 38, 38, 39, 39, 39, 39]
    assert "0 wrong" in run("replay", tmp_path / "t.npz", "--model", folder, "--device", "cpu")[1]
    planned = run("plan", folder, "--trace", tmp_path / "t.npz")[1]
    assert "156 tokens" in planned and "only 10 steps" in planned


def test_a_recording_stops_at_the_size_limit_and_the_reply_goes_on(generate, tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MAX_ARRAY_BYTES", 3 * 2 * 8 * 4 + 5)
    _, out, error = generate("--max-tokens", 5, "--record-trace", tmp_path / "t.npz")
    assert len(json.loads(out.split("\n")[0])["token_ids"]) == 5 and "3 of the first prompt's 5" in error
    assert load_trace(tmp_path / "t.npz").topk.shape == (3, 2, 8)


def test_a_recording_of_a_short_prompt_has_no_row_that_does_not_exist_yet(run, folder, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": [5, 6, 7]}')
    flags = ["--max-tokens", 7, "--ignore-eos", "--record-trace", tmp_path / "t.npz"]
    assert run("generate", folder, "--prompts", tmp_path / "p.jsonl", *flags)[0] == 0
    recorded = load_trace(tmp_path / "t.npz")
    assert (recorded.topk[:, 1] >= 0).sum(1).tolist() == recorded.rows.tolist() == [0, 1, 1, 1, 1, 2, 2]


def test_a_recording_that_fails_loses_nothing(generate, run, folder, tmp_path, monkeypatch):
    for path in (folder / "prompts.jsonl", tmp_path / "no" / "t.npz"):
        assert_one_line(generate("--record-trace", path), "an .npz file in a folder that exists")
    (path := tmp_path / "t.npz").write_text("old")
    short = ["generate", folder, "--prompt", "a", "--record-trace", path, "--json", "--ignore-eos"]
    status, out, error = run(*short, "--max-tokens", 1)
    assert status == 1 and "token_ids" in out and "selected no row" in error

    def full_disk(file, **arrays):
        file.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez_compressed", full_disk)
    status, out, error = run(*short, "--max-tokens", 5)
    assert status == 1 and "token_ids" in out and "No space left" in error
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "old"


@pytest.mark.parametrize("prompt", [40, 41, 42])  # Each ends at another place in a base64 quartet.
def test_a_reply_gives_its_decode_steps(tmp_path, prompt):
    path = tmp_path / "reply.json"
    reply, topk = sglang_reply(2, prompt)
    path.write_text(json.dumps(reply))
    (v4,) = load_traces(str(path), small_layout(SMALL_V4))
    assert v4.topk.tolist() == topk[prompt:].tolist()
    assert v4.rows.tolist() == [len(range(3, position + 1, 4)) for position in range(prompt, prompt + 5)]
    reply, topk = sglang_reply(4, prompt)
    path.write_text(json.dumps(reply))
    (glm,) = load_traces(str(path), small_layout(SMALL_GLM, indexer_types=["full", "shared"] * 2))
    assert glm.topk.tolist() == topk[prompt:, [0, 2]].tolist() and glm.rows[0] == prompt + 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_reply_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (first, topk), (second, _) = sglang_reply(), sglang_reply(new=3)
    text = "\n " + json.dumps([first, second], indent=2, ensure_ascii=False).replace("/", "\\/") + "\n"
    assert "\\/" in text
    (tmp_path / "out.txt").write_text(text, encoding, newline="\r\n")
    traces = load_traces(str(tmp_path / "out.txt"), small_layout())
    assert traces[0].topk.tolist() == topk[40:].tolist() and len(traces[1].rows) == 2


def test_plan_and_replay_agree_on_a_reply_of_real_dimensions(run, tmp_path):
    prompt, path = 2100, tmp_path / "reply.json"
    topk = np.zeros((prompt + 3, 21, 512), "<i4")
    topk[prompt:] = np.random.default_rng(0).random((3, 21, 525)).argsort()[..., :512]
    text = base64.b64encode(topk.tobytes()).decode()
    path.write_text(
        json.dumps(sglang_reply(prompt=4, indexer_topk=text, prompt_tokens=prompt, completion_tokens=4)[0])
    )
    replayed = json.loads(run("replay", path, "--json")[1])
    curve = json.loads(run("plan", "deepseek-v4-flash", "--trace", path, "--json")[1])["forecast"]["curve"]
    assert replayed["checked_rows"] == 3 * 21 * 512
    assert curve[2]["miss_rate"]["decayed"] == replayed["miss_rate"] == pytest.approx(524 / 1536, abs=0.001)
    assert_one_line(run("replay", path, "--top-k", 256), "not ranked")
    assert_one_line(run("replay", path, "--model", "deepseek-v4-pro"), "30 layers, top-1024", "the model")


SLOTS = base64.b64encode((np.arange(45 * 4 * 8, dtype="<i4")).tobytes()).decode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not a reply"),
        ("[]", "list of replies is empty"),
        ('{"error": {"message": "busy"}}', "meta_info"),
        ('data: {"text": "a"}\n\n', '"stream": false'),
        (json.dumps(sglang_reply(4)[0])[:-99], "truncated"),
        (sglang_reply(4, indexer_topk=None)[0], "--enable-return-indexer-topk"),
        (sglang_reply(4, prompt_tokens=-1)[0], "prompt_tokens"),
        (sglang_reply(4, completion_tokens=7)[0], "46 tokens"),
        (sglang_reply(4, new=1)[0], "no decode step"),
        (sglang_reply(4, indexer_topk="!" * len(SLOTS))[0], "not base64"),
        (sglang_reply(4, indexer_topk=SLOTS)[0], "SGLANG_DSA_FUSE_TOPK=0"),
        ([sglang_reply(4)[0]] * 2, "2 replies"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_reply_gets_one_line(run, tmp_path, content, cause):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_GLM))
    (tmp_path / "reply.json").write_text(content if isinstance(content, str) else json.dumps(content))
    assert_one_line(run("replay", tmp_path / "reply.json", "--model", tmp_path), "reply.json", cause)


def test_the_limits_on_a_reply_hold(run, tmp_path, monkeypatch):
    (path := tmp_path / "reply.json").write_text(json.dumps(sglang_reply()[0]), "utf-16")
    monkeypatch.setattr(trace, "MAX_ARRAY_BYTES", 2 * 2 * 8 * 4)
    assert len(load_traces(str(path), small_layout())[0].rows) == 2
    monkeypatch.setattr(replies, "MAX_COPIED_BYTES", 2000)
    assert_one_line(run("replay", path), "limit of 2,000 bytes")
    monkeypatch.setattr(replies, "MAX_REPLY_BYTES", 1024)
    assert_one_line(run("replay", path), "the limit is 1.0 KiB")
