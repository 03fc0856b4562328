"""Who selects and who holds rows: the keys that say so in each family, and V4.1's layout."""

import json

import pytest

from hisparse import ConfigError, load_layout
from hisparse.layout.builder import build_layout
from hisparse.layout.config import load_config
from hisparse.layout.sharing import without_sharing
from hisparse.units import MIB
from tests.layout.test_layout import unnamed, written
from tests.support import SMALL_GLM, SMALL_V4, assert_one_line, small_layout

FLASH, V41 = (load_config(name).values for name in ("deepseek-v4-flash", "deepseek-v4.1-flash"))
EVERY_FOURTH = {first: tuple(range(first, min(first + 8, 43), 2)) for first in (2, 10, 18, 26, 34, 42)}


@pytest.mark.parametrize(
    "keys",
    [
        {"index_topk_freq": 4},
        {"index_topk_freq": 4, "use_index_cache": True, "index_topk_pattern": None},
        {"index_topk_pattern": "FSSS" * 5 + "F"},
        {"index_topk_pattern": "SSFSSSSS" * 5 + "SSFS", "index_topk_freq": 2},
        {"indexer_types": ["full" if index % 8 == 2 else "shared" for index in range(43)]},
    ],
)
def test_v4_shares_selections_among_its_ratio_4_layers(keys):
    layout = small_layout(FLASH, "fp8", **keys)
    assert layout.groups == EVERY_FOURTH and layout.offloadable_layers == 21
    assert [layer.index for layer in layout.layers if layer.key_compressor] == [*EVERY_FOURTH]
    assert layout.block_offsets()[1] == 6 * 64 * 132 + 20 * 2 * 584


def test_an_offset_lets_more_of_the_first_layers_select():
    layout = small_layout(FLASH, index_topk_freq=4, index_skip_topk_offset=2)
    assert [*layout.groups] == [2, 4, 12, 20, 28, 36]


def test_an_engine_that_ignores_sharing_gets_the_plain_layout():
    config = load_config("deepseek-v4-flash").replace(index_topk_freq=4, index_topk_pattern="FS" * 10 + "F")
    assert build_layout(without_sharing(config)) == load_layout("deepseek-v4-flash")


def test_plan_counts_only_the_keys_of_layers_that_select(tmp_path, run):
    shared, plain = (
        json.loads(run("plan", model, "--context", "1M", "--json")[1])["gpu_bytes_resident"]
        for model in (written(tmp_path, FLASH | {"index_topk_freq": 4}), "deepseek-v4-flash")
    )
    assert plain - shared == pytest.approx(15 * 132 * MIB / 4, rel=0.01)


@pytest.mark.parametrize(
    ("base", "keys", "cause"),
    [
        (SMALL_V4, {"index_topk_freq": 0}, "index_topk_freq"),
        (SMALL_V4, {"index_topk_pattern": "SF"}, "index_topk_pattern makes layer 1 share"),
        (SMALL_V4, {"index_topk_pattern": "FSS"}, "3 entries for 4 layers, of which 2 are sparse"),
        (SMALL_V4, {"index_topk_freq": 2, "use_index_cache": False}, "use_index_cache is false"),
        (SMALL_V4, {"candidate_topk_blocks": 64}, "candidate_topk_blocks is not supported"),
        (SMALL_V4, {"kv_source_layer_ids": [1]}, "kv_source_layer_ids is not supported"),
        (SMALL_V4, {"index_local_tokens": 128}, "index_local_tokens is not supported"),
        (SMALL_V4, {"compress_rate_csa": 8}, "compress_rate_csa"),
        (SMALL_V4, {"compress_rates": {"compressed_sparse_attention": 8}}, "compress_rates"),
        (SMALL_GLM, {"index_kpool": 4}, "index_kpool is not supported"),
        (SMALL_GLM, {"sliding_window": 512}, "sliding_window is not supported"),
        (SMALL_GLM, {"layer_types": ["linear_attention"] * 4}, "layer_types"),
        (V41, {"index_topk_freq": 4}, "index_topk_freq is not supported"),
        (V41, {"kv_source_layer_ids": [2, 8, 14]}, "gives layer 20 no rows of its ratio"),
        (V41, {"kv_source_layer_ids": [8, 14, 20]}, "gives layer 2 no rows"),
        (V41, {"index_source_layer_ids": [2, 8, 20]}, "layer 14 is in kv_source_layer_ids but not"),
        (V41, {"index_source_layer_ids": [1, 2, 8, 14, 20]}, "layer 1, whose ratio is 0"),
        (V41, {"candidate_topk_blocks": 63}, "candidate_topk_blocks"),
        (V41, {"compress_ratios": [4] * 40}, "only 0, 1 and 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_changes_which_rows_are_read_is_honoured_or_refused_by_name(base, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        small_layout(base, **keys)


def test_keys_that_are_off_or_concern_no_rows_change_nothing():
    keys = {"kv_source_layer_ids": [], "index_kpool": None, "compress_rope_parameters": {"factor": 16}}
    assert small_layout(SMALL_V4, **keys, use_index_cache=False) == small_layout()


@pytest.mark.parametrize(
    ("kv_format", "rows", "keys", "window"), [("fp8", 1460, 330, 584), ("fp4", 720, 170, 528)]
)
def test_v41_has_the_published_bytes_per_token(kv_format, rows, keys, window):
    layout = load_layout("deepseek-v4.1-flash", kv_format)
    assert layout.rows_per_page * layout.row_format.row_bytes / layout.page_tokens == rows
    parts = filter(None, map(layout.block_part, layout.layers))
    assert sum(count * format.row_bytes for format, count in parts) / layout.page_tokens == keys
    assert layout.window_format.row_bytes == window


def test_v41_layers_read_the_latest_rows_through_the_latest_selection():
    layout = load_layout("deepseek-v4.1-flash")
    assert [layer.store for layer in layout.layers] == [0, 1, *[2] * 6, *[8] * 6, *[14] * 6, *[20] * 20]
    assert [layer.group for layer in layout.layers[18:26]] == [14, 14, 20, 20, 20, 20, 24, 24]
    assert layout.groups == {2: (2,), 8: (8,), 14: (14,), 20: (20,)}
    assert layout.selections == {2: 2, 8: 8, 14: 14} | dict.fromkeys((20, 24, 28, 32, 36), 20)
    assert (layout.offloadable_layers, layout.selected_layers) == (4, 8)
    with pytest.raises(ConfigError, match="layer 24 needs layer 20, which holds its rows"):
        layout.only(range(24, 40))


def test_v41_reads_the_same_in_every_dialect(tmp_path):
    text = V41 | {"model_type": "deepseek_v41_text", "compress_ratios": [*V41["compress_ratios"], 0, 0, 0]}
    nested = {"model_type": "deepseek_v41", "text_config": text, "vision_config": {"num_hidden_layers": 32}}
    inference = {key.replace("r_ids", "rs").removesuffix("_id"): value for key, value in V41.items()}
    for values in (nested, text, inference | {"model_type": None}):
        assert unnamed(load_layout(written(tmp_path, values))) == unnamed(load_layout("deepseek-v4.1-flash"))


def test_plan_gives_each_selection_of_v41_its_hot_rows(run):
    """Five of them select among the 64 rows that a page has at ratio 1, beside its 96 at ratio 2."""
    small, large = (
        json.loads(run("plan", "deepseek-v4.1-flash", "--context", "128K", "--hot-rows", rows, "--json")[1])
        for rows in (1024, 2048)
    )
    assert small["host_bytes"] == 2.5 * 592 * 128 * 1024
    more = large["gpu_bytes_offloaded"] - small["gpu_bytes_offloaded"]
    assert more == pytest.approx(
        5 * 1024 * (160 / 64 * 584 + 4 * 8), rel=0.02
    )  # A slot has 8 bytes of state.


def test_replay_refuses_v41(run):
    outcome = run("replay", "code", "--model", "deepseek-v4.1-flash")
    assert_one_line(outcome, "replay does not support deepseek-v4.1-flash")
