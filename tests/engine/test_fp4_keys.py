"""`key_format="fp4"` from the engine's settings and the commands."""

import json
import re
from functools import partial

import numpy as np
import pytest

from hisparse import CacheSettings, ConfigError, KVManager, load_layout
from hisparse.units import MIB
from tests.conftest import HAS_GPU
from tests.engines import assert_settled, finish, prefill, tokens
from tests.support import TINY_MODEL, assert_one_line, random_tokens, write_model

FLASH, FP4 = "deepseek-v4-flash", ("--key-format", "fp4")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("fp4"), HAS_GPU, **TINY_MODEL | {"index_head_dim": 128})


def test_workers_hand_over_fp4_keys_and_never_mix_them_with_fp8(engine, model):
    worker, sampling = partial(engine, model=model, dtype="float32", prefix_interval=0), tokens(5)
    first, second, fp8 = worker(key_format="fp4", offload="never"), worker(key_format="fp4"), worker()
    prompt = random_tokens(253)  # Its open group is folded in part, and closes at the decoder.
    expected = [one.generate([prompt], sampling)[0].token_ids for one in (first, fp8)]
    for sender, receiver in ((first, second), (first, fp8), (fp8, second)):
        result = receiver.submit(prompt, sampling, ticket=prefill(sender, prompt, sampling))
        finish(receiver)
        assert result.token_ids == expected[receiver is fp8]
        if fp8 in (sender, receiver):
            assert result.cached_tokens == 0 and "key_format" in result.transfer_error
        else:
            assert (result.cached_tokens, result.transfer_error) == (253, None)
    assert_settled(first, second, fp8)


def test_generate_takes_the_flag_and_refuses_keys_of_another_width(run, model, folder, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": random_tokens(100)}))
    flags = ["--prompts", prompts, "--max-tokens", 16, "--ignore-eos", "--json"]
    fp8, fp4 = (json.loads(run("generate", model, *flags, *more)[1]) for more in ((), FP4))
    assert fp8["token_ids"] != fp4["token_ids"]
    assert_one_line(run("generate", folder, *flags, *FP4), "index_head_dim of 128, not 16")


def test_a_request_of_128k_fits_in_80_mib(run):
    plan = json.loads(run("plan", FLASH, "--context", "128K", *FP4, "--json")[1])
    assert 21 * 32768 * 68 < plan["gpu_bytes_offloaded"] <= 80 * MIB
    budget = plan["shared_gpu_bytes_offloaded"] + 80 * MIB
    settings = CacheSettings(max_requests=1, max_tokens=1 << 17, gpu_bytes=budget)
    with KVManager(load_layout(FLASH, key_format="fp4"), settings, "cpu") as cache:
        assert cache.refusal(1 << 17) is None


def test_a_forecast_recommends_the_flag_and_says_that_its_scan_was_not_timed(run, tmp_path):
    np.savez(tmp_path / "t.npz", topk=np.tile(np.arange(512), (400, 1, 1)), rows=np.full(400, 32768))
    text = " ".join(run("plan", FLASH, "--trace", tmp_path / "t.npz", *FP4)[1].split())
    assert re.search(r"Recommended: .* --max-requests \d+ --key-format fp4", text)
    assert "one of fp8 keys does, byte for byte" in text and "another model" not in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["deepseek-v3.2"], "is for DeepSeek-V4 and V4.1"),
        (["glm-5.2"], "is for DeepSeek-V4 and V4.1"),
        ([FLASH, "--gpu", "h100"], "only on Blackwell"),
        ([FLASH, "--gpu", "b200"], "connector is untested"),
    ],
)
def test_plan_refuses_what_would_not_run(run, arguments, cause):
    assert_one_line(run("plan", *arguments, "--context", "128K", *FP4), cause)


def test_the_keys_format_is_chosen_apart_from_the_rows():
    for arguments, sizes in [
        ((FLASH, "bfloat16", "fp8"), (1024, 132)),
        ((FLASH, "float32", "fp4"), (2048, 68)),
        (("deepseek-v4.1-flash", "fp8", "fp4"), (584, 68)),
    ]:
        layout = load_layout(*arguments)
        assert (layout.row_format.row_bytes, layout.key_format.row_bytes) == sizes
    assert load_layout(FLASH, key_format="fp8") == load_layout(FLASH)
    with pytest.raises(ConfigError, match="key_format must be one of fp8, fp4"):
        load_layout(FLASH, key_format="int4")
