import json
import os
import shutil
import threading

import pytest
import torch
from tokenizers import Tokenizer

from hisparse.engine.prompts import read_prompts
from tests import oracle
from tests.hub import hub_serving
from tests.support import ROOT, TINY_MODEL, assert_one_line, random_tokens, run_python, write_model

EXACT = ["--dtype", "float32", "--kv-format", "float32", "--ignore-eos"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **TINY_MODEL)


@pytest.fixture
def generate(run, tmp_path):
    def generate(folder, content, *flags):
        if not isinstance(content, bytes):
            content = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in content).encode()
        (tmp_path / "prompts.jsonl").write_bytes(content)
        return run("generate", folder, "--prompts", tmp_path / "prompts.jsonl", "--json", *flags)

    return generate


def lines(outcome):
    assert outcome[0] == 0, outcome[2]
    return [json.loads(line) for line in outcome[1].split("\n")[:-1]]


def test_each_prompt_gets_a_line_in_input_order(generate, folder):
    tokenizer, long = Tokenizer.from_file(str(folder / "tokenizer.json")), random_tokens(600)
    prompts = [long, "naïve", [*long, 4]]
    results = lines(
        generate(folder, prompts, "--max-tokens", 5, "--gpu-gib", 0.01, "--host-gib", 0.01, *EXACT)
    )
    assert [result["cached_tokens"] for result in results] == [0, 0, 512]
    reference = oracle.load_reference(folder)
    for prompt, result in zip([long, tokenizer.encode("naïve").ids, prompts[2]], results, strict=True):
        assert len(result["token_ids"]) == 5 and result["text"] == tokenizer.decode(result["token_ids"])
        oracle.assert_greedy(reference, prompt, result["token_ids"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(generate, folder, encoding):
    saved = '\r\n{"prompt": "a\u2028b"}\r\n \t\r\n\ufeff{"id": 2, "prompt": [3, 4]}'.encode(encoding)
    assert lines(generate(folder, saved)) == lines(generate(folder, ["a\u2028b", [3, 4]]))


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_replies_are_printed_in_utf_8_whatever_the_locale(run, folder, flags):
    arguments = ["generate", folder, "--prompt", "a", "--device", "cpu", *EXACT, *flags]
    done = run_python("-m", "hisparse", *arguments, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.returncode == 0, done.stderr
    reply = done.stdout.splitlines()[-1]
    assert not reply.isascii() and reply == run(*arguments)[1].splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"[1]", 'the key "prompt"'),
        (b'{"text": "a"}', 'the key "prompt"'),
        (b'{"prompt": "a", "max_tokens": 2}', "max_tokens cannot be set"),
        (b'{"prompt": 5}', "text or a list"),
        (b'{"prompt": ""}', "empty"),
        (b'{"prompt": [1, "2"]}', "not a token id"),
        (b'{"prompt": [258]}', "token id 258"),
        (b'{"prompt": "caf\xe9"}', "utf-8"),
        (b'{"prompt": "%s"}' % (b"a" * 65530), "context of 65,536"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(generate, folder, line, cause):
    assert_one_line(generate(folder, b'{"prompt": [1]}\n\n' + line), "prompts.jsonl, line 3", cause)


def test_other_bad_input_gets_one_line(generate, run, folder):
    for outcome, cause in (
        (generate(folder, b"\n"), "no prompts"),
        (run("generate", folder), "either --prompts"),
        (run("generate", folder, "--prompts", "missing.jsonl"), "No such file"),
        (generate(folder, [[1]], "--top-p", 2), "top_p"),
        (generate(folder, [[1]], "--gpu-gib", 1e-6), "gpu pool"),
        (generate(folder, [[1], [1] * 999], "--host-gib", 1e-5, "--offload", "always"), "line 2: a request"),
        (generate(folder, [[1]], "--moe-backend", "triton", "--device", "cpu"), "triton-dense needs a GPU"),
        (generate("deepseek-v4-flash", [[1]]), "no weights"),
        (generate("glm-5.1", [[1]]), "only DeepSeek-V4"),
        (run("random-checkpoint", folder), "not empty"),
        (run("random-checkpoint", folder / "config.json"), "File exists"),
        (run("random-checkpoint", folder / "new", "--experts", 1), "2 experts of only 1"),
    ):
        assert_one_line(outcome, cause)


def test_weights_that_give_nan_are_an_error(generate, folder, tmp_path):
    tensors = oracle.read_tensors(folder)
    tensors["head.weight"][7, 3] = torch.nan
    broken = oracle.write_single_file(tmp_path / "broken", tensors, oracle.read_config(folder))
    for flags in ([], ["--temperature", 1]):
        assert_one_line(generate(broken, [[1]], *flags), "line 1", "not finite")


def test_verified_rows_turn_a_broken_fetch_into_an_error(generate, folder, broken_fetch):
    prompts, flags = [random_tokens(600)], ["--offload", "always", "--device", "cpu", *EXACT]
    assert len(lines(generate(folder, prompts, *flags))) == 1
    assert_one_line(generate(folder, prompts, *flags, "--verify-rows", 1), "line 1", "host cop")
    assert_one_line(generate(folder, prompts, "--verify-rows", 1.5), "--verify-rows", "from 0 to 1")


def test_a_model_without_a_tokenizer_takes_and_gives_only_ids(generate, folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer.json"))
    assert "text" not in lines(generate(bare, [[1, 2]]))[0]
    assert_one_line(generate(bare, ["text"]), "line 1", "tokenizer.json")


@pytest.mark.parametrize("flags", [[], ["--quantised"]])
def test_a_random_checkpoint_is_ready_to_use(run, tmp_path, flags):
    written = json.loads(run("random-checkpoint", tmp_path / "model", *flags, "--json")[1])
    tensors = oracle.read_tensors(tmp_path / "model")
    types = [tensors[f"layers.1.{name}.weight"].dtype for name in ("attn.wo_a", "ffn.experts.0.w1")]
    assert written["tensors"] == len(tensors)
    assert types == ([torch.float8_e4m3fn, torch.int8] if flags else [torch.bfloat16] * 2)
    status, out, _ = run("generate", tmp_path / "model", "--prompt", "[bold]Hello", "--max-tokens", 4)
    assert status == 0 and "Cached" in out and "\n1: " in out


def test_the_length_of_a_reply_may_end_in_k(run, folder):
    assert_one_line(run("generate", folder, "--prompt", "a", "--max-tokens", "8192K"), "8,388,608 new ones")


@pytest.mark.long
def test_a_checkpoint_is_downloaded_by_its_hub_name(generate, folder, tmp_path):
    with hub_serving(folder, tmp_path / "home") as environment:
        process = run_python(
            "-m", "hisparse", "generate", "someone/small", "--prompt", "Hi", "--json", **environment
        )
    assert lines((process.returncode, process.stdout, process.stderr)) == lines(generate(folder, ["Hi"]))


@pytest.mark.gpu
def test_flashs_real_dimensions_give_the_same_tokens_offloaded_after_a_32k_prefill(run, generate, tmp_path):
    folder = tmp_path / "flash"
    flags = ["--like", "deepseek-v4-flash", "--layers", 5, "--experts", 8, "--quantised"]
    assert run("random-checkpoint", folder, *flags)[0] == 0
    prompts = [torch.randint(129_280, (length,)).tolist() for length in (33_000, 5_000)]
    prompts.append(prompts[0] + prompts[1][:10])
    resident, offloaded = (
        lines(generate(folder, prompts, "--max-tokens", 64, "--offload", mode))
        for mode in ("never", "always")
    )
    assert offloaded == resident and [result["cached_tokens"] for result in resident] == [0, 0, 32_768]
    assert all(len(set(result["token_ids"])) > 32 for result in resident)


def test_a_named_pipe_may_get_its_writer_after_its_reader(tmp_path):
    os.mkfifo(path := tmp_path / "prompts")
    writer = threading.Timer(0.3, path.write_text, ['{"prompt": "late"}'])
    writer.daemon = True
    writer.start()
    assert [prompt for _, prompt in read_prompts(path)] == ["late"]


def test_prompts_may_come_through_a_pipe():
    source, sink = os.pipe()
    with open(source, "rb"):
        with open(sink, "wb") as file:
            file.write(b'{"prompt": [1]}')
        assert [prompt for _, prompt in read_prompts(ROOT / f"/dev/fd/{source}")] == [[1]]
