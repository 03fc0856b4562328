"""What is refused before any weights load, by the start and by the doctor."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.platforms.interface import DeviceCapability

from hisparse.bench.vllm.model import rank_config
from hisparse.layout.config import load_config
from hisparse_vllm import checks, plan, startup, versions
from hisparse_vllm.names import FAMILIES
from hisparse_vllm.recall import may_park
from hisparse_vllm.verdict import judge
from tests.in_vllm import v32, v41
from tests.in_vllm.engines import ENGINE, HOST_PAGES, cpu_only, offload
from tests.support import ROOT

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
BOTH = {"kv_connector": "MultiConnector", "kv_role": "kv_both"} | {
    "kv_connector_extra_config": {"connectors": [offload(), NIXL]}
}


def config_of(model, kv_transfer_config=None, **options):
    connector = KVTransferConfig(**kv_transfer_config or offload())
    options = ENGINE | {"compilation_config": {}, "kv_transfer_config": connector} | options
    return EngineArgs(model, **options).create_engine_config()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_transfer_config": offload(hot_row=1024)}, "unknown field `hot_row`"),
        ({"kv_transfer_config": offload(host_pool_gib=0.0001)}, "one request of 3,584 tokens needs"),
        (
            {"kv_transfer_config": offload(host_pool_gib=16000), "data_parallel_size": 8},
            "needs 16,000.0 GiB, but",
        ),
        ({"kv_transfer_config": offload(offload="never")}, "Invalid enum value 'never' - at `offload`"),
        ({"kv_transfer_config": offload(verify_rows=2)}, "<= 1.0 - at `verify_rows`"),
        ({"kv_transfer_config": offload(record={"folder": "no such"})}, "a folder that exists"),
        ({"kv_transfer_config": BOTH}, "second KV connector would not move the rows"),
        (
            {"kv_offloading_size": 1},
            "kv-offloading-size would not move our rows: set remember instead",
        ),
        ({"kv_transfer_config": offload(remember=True), "enable_prefix_caching": False}, "remember finds"),
        ({"kv_cache_dtype": "bfloat16"}, "no rows of bfloat16 for V4: set --kv-cache-dtype to fp8"),
        ({"runner": "pooling"}, "a pooling model has no decodes"),
        (
            {"kv_transfer_config": offload(transfer={"port": 65533}), "data_parallel_size": 4},
            "each of 4 workers adds its number to the transfer port 65533",
        ),
        ({"block_size": 512}, "a host page holds 256 tokens: set --block-size to that"),
        ({"pipeline_parallel_size": 4}, "pipeline stage 0 has no ratio-4 layer"),
        ({"prefill_context_parallel_size": 2}, "context parallelism"),
        ({"attention_backend": "FLASHINFER_MLA_SPARSE_DSV4"}, "back end FLASHINFER_MLA_SPARSE_DSV4"),
        pytest.param(
            {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 1}},
            "by draft_model",
            marks=pytest.mark.long,
        ),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 8}}, "more than 7 speculative"),
        pytest.param(
            {
                "speculative_config": {
                    "method": "mtp",
                    "num_speculative_tokens": 1,
                    "enable_adaptive_verification": True,
                }
            },
            "drop enable_adaptive_verification",
            marks=pytest.mark.long,
        ),
        ({"compilation_config": {"cudagraph_mode": "FULL"}}, "cudagraph_mode FULL"),
        ({"disable_hybrid_kv_cache_manager": True}, "disable-hybrid"),
    ],
)
@cpu_only
def test_a_config_that_is_not_known_to_be_right_is_refused(model, options, cause):
    if "draft_model" in cause:
        options["speculative_config"]["model"] = model
    with pytest.raises(Exception, match=cause):
        config_of(model, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"block_size": 256}, "a host page holds 64 tokens"),
        ({"attention_backend": "FLASHINFER_MLA_SPARSE"}, "back end FLASHINFER_MLA_SPARSE"),
        ({"kv_cache_dtype": "nvfp4_ds_mla"}, "set --kv-cache-dtype to fp8 or bfloat16"),
        ({"kv_cache_dtype_skip_layers": ["1"]}, "drop --kv-cache-dtype-skip-layers"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 1}}, "other than MTP"),
        ({"enable_lora": True}, "--enable-lora is untested"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism is untested"),
        (
            {"tensor_parallel_size": 2, "attention_config": {"sparse_mla_shard_q_mode": "fuse_sp"}},
            "drop sparse_mla_shard_q_mode",
        ),
    ],
)
@cpu_only
def test_what_is_not_known_to_be_right_for_glm_is_refused(tmp_path, options, cause):
    with pytest.raises(Exception, match=cause):
        config_of(
            v32.write(tmp_path, "glm-5.2"),
            **{"kv_transfer_config": offload(hot_rows=None, **v32.KEYS)} | options,
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_transfer_config": offload(record={"folder": "."}, **v32.KEYS)}, "V4.1 has two: drop record"),
        ({"block_size": 128}, "a host page holds 64 tokens"),
        ({"attention_backend": "FLASHMLA_MEGA_ATTN_DSV41"}, "back end FLASHMLA_MEGA_ATTN_DSV41"),
        ({"kv_cache_dtype": "nvfp4_ds_mla"}, "set --kv-cache-dtype to fp8"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism is untested"),
    ],
)
@cpu_only
@pytest.mark.long
def test_what_is_not_known_to_be_right_for_v41_is_refused(tmp_path, options, cause):
    with pytest.raises(Exception, match=cause):
        config_of(v41.write(tmp_path), **{"kv_transfer_config": offload(**v32.KEYS)} | options)


@pytest.mark.long
@pytest.mark.parametrize(("capability", "refused"), [((9, 0), False), ((10, 0), True)])
def test_v41_is_refused_on_blackwell(tmp_path, monkeypatch, capability, refused):
    config = config_of(v41.write(tmp_path), offload(**v32.KEYS))
    gpu = SimpleNamespace(is_cuda=lambda: True, get_device_capability=lambda: DeviceCapability(*capability))
    monkeypatch.setattr(checks, "current_platform", gpu)
    assert ["use an H100 or H200" in text for text in checks.machine_refusals(config)] == [True] * refused


@cpu_only
@pytest.mark.parametrize(("major", "backend"), [(9, None), (10, None), (10, "FLASHMLA_SPARSE")])
def test_glm_on_blackwell_must_name_its_back_end(tmp_path, monkeypatch, major, backend):
    config = config_of(v32.write(tmp_path, "glm-5.2"), offload(**v32.KEYS), attention_backend=backend)
    gpu = SimpleNamespace(is_cuda=lambda: True, get_device_capability=lambda: DeviceCapability(major, 0))
    monkeypatch.setattr(checks, "current_platform", gpu)
    found = ["add --attention-backend FLASHMLA_SPARSE" in text for text in checks.machine_refusals(config)]
    assert found == [True] * (major == 10 and not backend)


@pytest.mark.parametrize(("plugins", "refused"), [("adapter", True), ("adapter,hisparse", False)])
def test_a_list_of_plugins_must_name_ours(model, monkeypatch, plugins, refused):
    config = config_of(model)
    monkeypatch.setattr(checks.envs, "VLLM_PLUGINS", plugins.split(","))
    assert ["add hisparse to it" in text for text in checks.machine_refusals(config)] == [True] * refused


@cpu_only
@pytest.mark.parametrize("ranks", [1, 2])
def test_glm_s_ranks_need_no_further_flag_to_see_every_selection(tmp_path, ranks):
    config = config_of(v32.write(tmp_path, "glm-5.2"), offload(**v32.KEYS), tensor_parallel_size=ranks)
    assert config.attention_config.sparse_mla_shard_q == (ranks == 1)


@cpu_only
def test_glm_s_layers_share_selections_as_vllm_has_them_do(tmp_path):
    """vLLM reads no `use_index_cache`, which our own reader would find at odds with the pattern."""
    model = v32.write(tmp_path, "glm-5.2", index_topk_pattern="FSFF", use_index_cache=False)
    config = config_of(model, offload(**v32.KEYS), kv_cache_dtype="bfloat16")
    layout = plan.layout_of(config)
    assert layout.groups == {0: (0, 1), 2: (2,), 3: (3,)} and layout.row_format.row_bytes == 1152


@pytest.mark.parametrize(
    ("changes", "role", "cause"),
    [
        ({"distributed_executor_backend": "ray", "tensor_parallel_size": 2}, "kv_producer", None),
        ({"distributed_executor_backend": "ray", "pipeline_parallel_size": 2}, "kv_both", "under ray"),
        ({"distributed_executor_backend": "external_launcher"}, "kv_both", None),
        ({"distributed_executor_backend": "external_launcher"}, "kv_producer", "needs one scheduler"),
        (
            {"distributed_executor_backend": "external_launcher", "data_parallel_size": 2},
            "kv_both",
            "under ext",
        ),
        ({"data_parallel_backend": "ray"}, "kv_both", "data parallelism under Ray"),
        ({"enable_elastic_ep": True}, "kv_both", "drop --enable-elastic-ep"),
        ({"enable_fault_tolerance": True}, "kv_both", "--enable-fault-tolerance is untested"),
    ],
)
def test_other_ways_to_start_ranks(model, changes, role, cause):
    """The changes are made afterwards, since vLLM would want Ray, torchrun or several GPUs."""
    config = config_of(model, offload(role))
    vars(config.parallel_config).update(changes)
    assert [cause in text for text in checks.command_refusals(config)] == [True] * bool(cause)


def test_vllm_s_own_checksums_are_refused(model):
    config = config_of(model)
    config.kv_transfer_config.enable_kv_checksum = True  # A field since 0.36.
    assert ["drop enable_kv_checksum" in text for text in checks.command_refusals(config)] == [True]


@cpu_only
@pytest.mark.parametrize(
    ("keys", "cause"), [({"host_pool_gib": 0.0001}, "one request"), ({"hot": 1}, "`hot`")]
)
def test_a_bad_key_hides_no_refusal_of_the_model(tmp_path, keys, cause):
    with pytest.raises(Exception, match=rf"\(1\) .*use tensor or data parallelism; \(2\) .*{cause}"):
        config_of(v32.write(tmp_path, "glm-5.2"), offload(**keys), pipeline_parallel_size=2)


def test_one_message_lists_every_refusal(model):
    with pytest.raises(
        Exception, match=r"\(1\) --kv-offloading-size.*\(2\) cudagraph_mode.*\(3\).*`hot_row`"
    ):
        config_of(
            model, offload(hot_row=1), kv_offloading_size=1, compilation_config={"cudagraph_mode": "FULL"}
        )


@pytest.mark.parametrize(
    ("capability", "refused"), [((8, 9), True), ((9, 0), False), ((10, 0), False), ((12, 0), True)]
)
def test_a_gpu_without_flashmla_is_refused_with_no_advice_to_choose_it(
    model, monkeypatch, capability, refused
):
    config = config_of(model)
    gpu = SimpleNamespace(is_cuda=lambda: True, get_device_capability=lambda: DeviceCapability(*capability))
    monkeypatch.setattr(checks, "current_platform", gpu)
    cause = f"no FlashMLA for GPUs of compute capability {capability[0]}.{capability[1]}: use one of 9.x"
    assert [cause in text for text in checks.machine_refusals(config)] == [True] * refused


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("DeepseekV4ForConditionalGeneration", "DeepSeek-V4-Vision"), ("LlamaForCausalLM", "LlamaForCausalLM")],
)
def test_another_model_is_refused_by_name(model, architecture, name):
    config = config_of(model)
    config.model_config._architecture, config.model_config.config_updated = architecture, False
    with pytest.raises(Exception, match=f"this model is {name}, and only DeepseekV4ForCausalLM"):
        config.try_verify_and_update_config()


def test_keys_that_share_selections_are_ignored_as_vllm_ignores_them(model):
    source = "".join(
        path.read_text() for path in Path(vllm.__file__).parent.glob("models/deepseek_v4/**/*.py")
    )
    assert "index_topk_freq" not in source
    assert plan.layout_of(config_of(model, hf_overrides={"index_topk_freq": 4})).groups == {1: (1,), 3: (3,)}


@cpu_only
@pytest.mark.parametrize(
    ("options", "pages"),
    [
        ({"data_parallel_size": 4}, HOST_PAGES // 4),
        ({"data_parallel_size": 4, "data_parallel_size_local": 2}, HOST_PAGES // 2),
        ({"tensor_parallel_size": 2, "nnodes": 2}, HOST_PAGES),
        ({"pipeline_parallel_size": 2}, HOST_PAGES),
        ({"pipeline_parallel_size": 2, "nnodes": 2}, 2 * HOST_PAGES),
    ],
)
def test_the_host_pool_is_the_budget_of_a_node(model, options, pages):
    assert plan.plan_of(config_of(model, **options)).host_pages == pages


class TestVersions:
    @pytest.fixture
    def pretend(self, monkeypatch):
        def pretend(version):
            monkeypatch.setattr(vllm, "__version__", version.format(minor=minor))

        minor = vllm.__version__.rpartition(".")[0]
        return pretend

    @pytest.fixture
    def patched(self, pretend, monkeypatch, tmp_path):
        """A patch release, whose source is a copy."""
        for file in {seam.partition(":")[0] for seam in json.loads(versions._DIGESTS.read_text())["0.35.0"]}:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(vllm.__file__).parent / file, tmp_path / file)
        monkeypatch.setattr(vllm, "__file__", str(tmp_path / "__init__.py"))
        pretend("{minor}.2+cu130")
        return tmp_path

    def test_a_patch_release_with_the_same_seams_is_accepted(self, model, pretend):
        pretend("{minor}.1")
        assert config_of(model).model_config.model_class_overrides

    @pytest.mark.parametrize("architecture", FAMILIES)
    def test_one_that_changed_a_seam_is_refused_by_its_name(self, patched, architecture):
        pool = patched / "v1/core/block_pool.py"
        pool.write_text("# A change beside the seam.\n" + pool.read_text())
        assert not versions.version_refusals({}, architecture)
        pool.write_text(pool.read_text().replace("def touch(", "def feel("))
        (cause,) = versions.version_refusals({}, architecture)
        assert "has changed v1/core/block_pool.py:BlockPool, which" in cause

    @pytest.mark.parametrize("file", ["v1/attention/backends/mla/indexer.py", "v1/core/kv_cache_utils.py"])
    def test_what_every_model_relies_on_is_a_seam_of_each(self, patched, file):
        (patched / file).write_text("")
        assert all(versions.version_refusals({}, name) for name in FAMILIES)

    def test_a_change_to_one_model_refuses_no_other(self, patched):
        (patched / "models/deepseek_v32/attention.py").write_text("")
        refused = {name for name in FAMILIES if versions.version_refusals({}, name)}
        assert refused == {"DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"}

    def test_a_later_one_can_be_tried_with_the_self_check_on(self, model, pretend):
        pretend("1.2.0")
        with pytest.raises(Exception, match=r"vLLM 1\.2\.0 is untested.* or set try_untested_vllm"):
            config_of(model)
        assert plan.plan_of(config_of(model, offload(try_untested_vllm=True))).geometry.verified_rows > 0
        pretend("0.34.0")
        with pytest.raises(Exception, match=r"install vLLM 0\.35\.0 or 0\.36\.0"):
            config_of(model, offload(try_untested_vllm=True))

    @pytest.mark.long
    def test_a_vllm_that_does_not_ask_loads_nothing_more(self):
        script = (
            "import sys, hisparse_vllm as h; h.register(); print([m for m in sys.modules if m[:3] == 'his'])"
        )
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
        assert "['hisparse_vllm.names', 'hisparse_vllm', 'hisparse_vllm.startup']" in done.stdout
        startup.hook(bare := type("ConfigWithoutOurSeam", (), {}))
        assert not hasattr(bare, "try_verify_and_update_config")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Folders with only a config of the real dimensions, by the models' names on the hub."""
    folders = {}
    for name in ("DeepSeek-V4-Flash", "DeepSeek-V4-Pro"):
        folder = folders[f"deepseek-ai/{name}"] = tmp_path_factory.mktemp(name)
        values = rank_config() | load_config(name.lower()).values
        values.pop("hisparse_preset")
        (folder / "config.json").write_text(json.dumps(values))
    return folders


def documented_commands():
    text = "".join((ROOT / page).read_text() for page in ("README.md", "docs/vllm.md"))
    scripts = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    flag = re.search(r"^OFFLOAD=('.*?')$", scripts, re.DOTALL | re.MULTILINE)[1]
    commands = re.findall(r"^vllm serve ((?:[^'\n]|'[^']*')*)", scripts, re.MULTILINE)
    return [shlex.split(command.replace('"$OFFLOAD"', flag), comments=True) for command in commands]


@cpu_only
def test_every_documented_command_passes_the_check_at_the_start(published, monkeypatch):
    monkeypatch.setenv("HISPARSE_PEER_SECRET", "as the page says")
    commands = documented_commands()
    assert len(commands) >= 7
    for model, *flags in commands:
        assert judge([str(published[model]), *flags]).command == [], flags


@cpu_only
def test_a_command_without_the_flag_or_with_a_slip_is_told_so(model):
    missing, other = judge([model, "--kv-sharing-fast-prefill"]).command
    assert "name HisparseOffloadConnector" in missing and "--kv-sharing-fast-prefill would skip" in other
    (cause,) = judge([model, "--tensor-paralel-size", "2"]).command
    assert "unrecognized arguments: --tensor-paralel-size" in cause


@pytest.mark.long
def test_the_doctor_gives_the_verdict_without_weights(published):
    command = [sys.executable, "-m", "hisparse", "doctor", "--vllm", "--json", "--", "vllm", "serve"]
    command += [
        str(published["deepseek-ai/DeepSeek-V4-Flash"]),
        "--kv-sharing-fast-prefill",
        "--kv-offloading-size=8",
    ]
    command += ["--kv-transfer-config", json.dumps(offload(host_pool_gib=16000))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    found = json.loads(done.stdout)["checks"]
    assert done.returncode == 1 and "lower host_pool_gib" in found["vllm_machine"]["advice"]
    assert [line.split()[0] for line in found["vllm_command"]["advice"].splitlines()] == [
        "--kv-offloading-size",
        "--kv-sharing-fast-prefill",
    ]


def test_resumes_stay_in_the_batch_where_vllm_could_not_reset_or_admit_beside_them(model, monkeypatch):
    config = config_of(model)
    assert may_park(config)
    for owner, name, value in (
        (config, "weight_transfer_config", object()),
        (config.model_config, "enable_sleep_mode", True),
        (config.scheduler_config, "max_num_inflight_kv_loads", 4),
        (config.scheduler_config, "max_async_kv_loads_per_step", 4),
        (config.scheduler_config, "scheduler_reserve_full_isl", False),
        (vllm.envs, "VLLM_SERVER_DEV_MODE", True),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert not may_park(config), name
