import json
import re

import pytest
import transformers
from msgspec import structs

from hisparse import ConfigError, load_layout
from hisparse.layout.config import load_config
from hisparse.layout.source import preset_names
from hisparse.models.deepseek_v4.config import AttentionConfig
from tests.hub import hub_serving
from tests.support import ROOT, SMALL_GLM, SMALL_V4, assert_one_line, run_python, small_layout


def written(folder, values):
    path = folder / "config.json"
    path.write_bytes(values if isinstance(values, bytes) else json.dumps(values).encode())
    return path


def unnamed(layout):
    return structs.replace(layout, name="")


@pytest.mark.parametrize(
    ("name", "layers", "groups", "top_k", "offloadable", "keys", "dense"),
    [
        ("deepseek-v4-flash", 43, 21, 512, 3066, 693, 91.25),
        ("deepseek-v4-pro", 61, 30, 1024, 4380, 990, 141.4375),
        ("deepseek-v3.2", 61, 61, 2048, 40016, 8052, 0),
        ("glm-5", 78, 78, 2048, 51168, 10296, 0),
        ("glm-5.1", 78, 78, 2048, 51168, 10296, 0),
        ("glm-5.2", 78, 21, 2048, 51168, 2772, 0),
    ],
)
def test_presets_have_the_published_bytes_per_token(name, layers, groups, top_k, offloadable, keys, dense):
    layout = load_layout(name)
    assert name in preset_names()
    assert (len(layout.layers), len(layout.groups), layout.top_k) == (layers, groups, top_k)
    assert layout.offloadable_layers * layout.row_format.row_bytes / layout.ratio == offloadable
    assert layout.block_offsets()[1] / layout.page_tokens == keys + dense


def test_every_model_that_the_docs_name_has_a_preset():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("connectors/*.md")]
    text = " ".join(page.read_text() for page in pages).lower()
    named = {
        f"deepseek-{name}"
        for name in re.findall(r"\b(v[3-9]\.\d(?![.\d]\d)(?:-flash|-pro)?|v\d-(?:flash|pro))\b", text)
    }
    named |= set(re.findall(r"\bglm-\d(?:\.\d)?", text))
    assert {"glm-5", "deepseek-v4-flash", "deepseek-v3.2"} <= named
    assert named - {"deepseek-v4.1"} == {*preset_names()}  # That one is a family, whose model is Flash.


def test_deepseek_ref_reads_as_v4(tmp_path):
    path = written(tmp_path, load_config("deepseek-v4-flash").values | {"model_type": "deepseek_ref"})
    assert unnamed(load_layout(path)) == unnamed(load_layout("deepseek-v4-flash"))
    assert AttentionConfig.of(load_config(path)) == AttentionConfig.of(load_config("deepseek-v4-flash"))


def test_every_way_to_declare_shared_selections_agrees(tmp_path):
    full = [0, 1, 2, *range(6, 75, 4)]
    assert list(load_layout("glm-5.2").groups) == full and load_layout("glm-5.2").groups[74] == (
        74,
        75,
        76,
        77,
    )
    preset = load_config("glm-5.2").values | {"index_topk_freq": 1}
    for declared in (
        {"indexer_types": ["full" if i in full else "shared" for i in range(78)]},
        {"index_topk_pattern": "".join("F" if i in full else "S" for i in range(78)), "indexer_types": None},
    ):
        assert unnamed(load_layout(written(tmp_path, preset | declared))) == unnamed(load_layout("glm-5.2"))


def test_deepseeks_inference_dialect_reads_as_the_published_one(tmp_path):
    renamed = {"hidden_size": "dim", "num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"}
    renamed |= {"qk_rope_head_dim": "rope_head_dim", "sliding_window": "window_size"}
    dropped = ("model_type", "rope_scaling", "max_position_embeddings", "hisparse_preset")
    values = {
        renamed.get(k, k): v for k, v in load_config("deepseek-v4-flash").values.items() if k not in dropped
    }
    values |= {
        "original_seq_len": 65536,
        "rope_factor": 16,
        "compress_ratios": [*values["compress_ratios"], 0],
    }
    path = written(tmp_path, values)
    assert unnamed(load_layout(path)) == unnamed(load_layout("deepseek-v4-flash"))
    assert AttentionConfig.of(load_config(path)) == AttentionConfig.of(load_config("deepseek-v4-flash"))


@pytest.mark.parametrize("name", [name for name in preset_names() if "v4.1" not in name])
def test_a_folder_that_transformers_saved_reads_as_its_preset(tmp_path, name):
    values = {key: value for key, value in load_config(name).values.items() if key != "hisparse_preset"}
    transformers.AutoConfig.for_model(**values).save_pretrained(tmp_path)
    assert unnamed(load_layout(tmp_path)) == unnamed(load_layout(name))
    if "v4" in name:
        assert "compress_ratios" not in json.loads((tmp_path / "config.json").read_text())
        assert AttentionConfig.of(load_config(tmp_path)) == AttentionConfig.of(load_config(name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path, encoding):
    text = json.dumps(SMALL_V4 | {"note": "größe"}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert unnamed(load_layout(written(tmp_path, text.encode(encoding)), "float32")) == unnamed(
        small_layout()
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"model_type": "deepseek_v41", "text_config": {}}, "missing required field"),
        ({"model_type": "llama"}, "'llama' is not supported"),
        ({}, "no model_type"),
        (SMALL_GLM | {"model_type": "deepseek_ref"}, "'deepseek_ref', and its keys are not"),
        (SMALL_V4 | {"hisparse_preset": 2}, "version 2"),
        (SMALL_V4 | {"index_topk": None}, "missing required field `index_topk`"),
        (SMALL_V4 | {"index_topk": 0}, "index_topk"),
        (SMALL_V4 | {"head_dim": "wide"}, "head_dim"),
        (SMALL_V4 | {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        (SMALL_V4 | {"qk_rope_head_dim": 32}, "less than head_dim"),
        (SMALL_V4 | {"compress_ratios": [0, 4]}, "2 entries for 4 layers"),
        (SMALL_V4 | {"compress_ratios": [0, 4, 2, 4]}, r"compress_ratios\[2\] is 2"),
        (SMALL_V4 | {"layer_types": ["linear"] * 4}, "'linear'"),
        (SMALL_V4 | {"layer_types": ["sliding_attention"] * 4}, "disagree"),
        (SMALL_V4 | {"n_layers": 3}, "n_layers and num_hidden_layers"),
        (SMALL_V4 | {"head_dim": "\ud800"}, "Unicode"),
        (SMALL_GLM | {"indexer_types": ["shared"] * 4}, "layer 0"),
        (b'{"model_type": ', "not valid JSON"),
        (b'{\n"caf\xe9": 1}', "line 2: not valid utf-8"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        (b" " * (1 << 20) + b"{}", "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_names_its_file_and_the_cause(tmp_path, content, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        load_layout(written(tmp_path, content))
    assert str(error.value).startswith(str(tmp_path / "config.json"))


def test_an_unknown_model_or_format_is_refused(tmp_path):
    for arguments, cause in (
        (["deepseek-v5"], "deepseek-v4-flash, deepseek-v4-pro"),
        (["missing/config.json"], "not a file"),
        ([tmp_path], "no config.json"),
        (["glm-5.1", "fp4"], "kv_format"),
    ):
        with pytest.raises(ConfigError, match=cause):
            load_layout(*arguments)
    with pytest.raises(ConfigError, match="needs layer 2"):
        load_layout("glm-5.2").only([3, 4])


@pytest.mark.long
def test_a_hub_name_is_downloaded(tmp_path):
    (tmp_path / "model").mkdir()
    with hub_serving(written(tmp_path / "model", SMALL_V4).parent, tmp_path) as environment:
        found, missing = (
            run_python("-m", "hisparse", "plan", name, "--context", "1K", "--json", **environment)
            for name in ("someone/small", "someone/else")
        )
    assert json.loads(found.stdout)["hot_rows"] == 16
    assert_one_line((missing.returncode, missing.stdout, missing.stderr), "someone/else")
