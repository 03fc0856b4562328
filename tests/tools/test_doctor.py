import ctypes
import json
import resource

import pytest

from hisparse.tools.doctor import diagnose, judge_link
from hisparse.transport.mover import NixlMover
from tests.memory.support import needs_huge_pages
from tests.support import assert_one_line, run_python

PORT = "sys/class/infiniband/mlx5_0/ports/1/state"


def nodes(listed):
    return {"proc/self/status": f"Mems_allowed_list:\t{listed}\n", "sys/devices/system/node/has_cpu": listed}


def findings(root, files):
    for path, text in ({"proc/meminfo": "MemAvailable: 8388608 kB\n"} | files).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return diagnose("cpu", root).checks


def test_a_working_machine_passes_and_only_what_was_tried_is_ok(run, device):
    status, out, _ = run("doctor", "--device", device.type, "--json")
    result = json.loads(out)
    assert (status, result["ok"], result["version"]) == (0, True, 1)
    statuses = {name: finding["status"] for name, finding in result["checks"].items()}
    assert statuses["nixl"] == statuses["host_memory"] == "ok"
    on_gpu = device.type == "cuda"
    assert (
        (statuses["gpu"] == "ok") == (statuses["triton"] == "ok") == (statuses["link"] != "skipped") == on_gpu
    )


def test_bytes_that_do_not_arrive_fail_with_advice(run, monkeypatch):
    monkeypatch.setattr(NixlMover, "copy", lambda *arguments: None)
    status, out, _ = run("doctor", "--device", "cpu")
    findings, advice = out.split("What to change")
    assert status == 1 and "failed   a READ from host to host memory brought wrong bytes" in findings
    assert "nixl: Reinstall" in advice


def test_a_broken_environment_is_reported_and_the_other_checks_still_run():
    program = "from hisparse.cli.main import main; raise SystemExit(main(['doctor', '--json']))"
    done = run_python("-c", program, UCX_TLS="none-such", CUDA_VISIBLE_DEVICES="", CC="none-such")
    checks = json.loads(done.stdout)["checks"]
    assert done.returncode == 1 and "Traceback" not in done.stderr
    statuses = [checks[name]["status"] for name in ("gpu", "triton", "nixl", "host_memory")]
    assert statuses == ["warning", "warning", "failed", "ok"] and "UCX_TLS" in checks["nixl"]["advice"]


@pytest.mark.parametrize(
    ("files", "check", "status", "found"),
    [
        ({}, "host_memory", "ok", "8.0 GiB"),
        ({"proc/meminfo": "MemAvailable: 1024 kB\n"}, "host_memory", "failed", "only 1.0 MiB"),
        (nodes("0"), "numa", "skipped", "no nodes to choose"),
        (nodes("1000-1001"), "numa", "warning", "refuses to place a pool among nodes 1000, 1001"),
        ({}, "rdma", "skipped", "no card"),
        ({PORT: "1: DOWN\n"}, "rdma", "warning", "no port is active"),
    ],
)
def test_the_systems_settings_are_judged(tmp_path, files, check, status, found):
    finding = findings(tmp_path, files)[check]
    assert finding.status == status and found in finding.found
    assert bool(finding.advice) == (status in ("warning", "failed"))


@needs_huge_pages
def test_huge_pages_are_reported_as_the_pools_get_them(device):
    finding = diagnose(device.type).checks["huge_pages"]
    assert finding.status == "ok" and finding.found.count("100%") == 2


def test_pools_without_huge_pages_are_warned_of_whatever_the_systems_settings():
    prctl, set_thp_disable = ctypes.CDLL(None).prctl, 41
    prctl.argtypes = [ctypes.c_ulong] * 5
    assert prctl(set_thp_disable, 1, 0, 0, 0) == 0
    try:
        finding = diagnose("cpu").checks["huge_pages"]
    finally:
        prctl(set_thp_disable, 0, 0, 0, 0)
    assert finding.status == "warning" and finding.found.startswith("0% of a private trial pool, and 0% ")
    assert "madvise to enabled and advise to shmem_enabled" in finding.advice


@pytest.mark.parametrize(("limit", "status"), [(65536, "warning"), (resource.RLIM_INFINITY, "ok")])
def test_rdma_needs_unlimited_locked_memory(tmp_path, monkeypatch, limit, status):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limit, limit))
    finding = findings(tmp_path, {PORT: "4: ACTIVE\n"})["rdma"]
    assert finding.status == status and "mlx5_0:1" in finding.found


@pytest.mark.parametrize(("allowed", "others"), [("self,tcp", False), ("all", True)])
def test_the_transports_are_those_that_ucx_finds(monkeypatch, allowed, others):
    monkeypatch.setenv("UCX_TLS", allowed)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    found = diagnose("cpu").checks["nixl"].found
    assert "self (memory)" in found and "tcp (lo)" in found and ("posix (memory)" in found) == others


def test_reading_gpus_through_sockets_is_warned_of(monkeypatch):
    monkeypatch.setenv("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "off")
    assert "Unset UCX_CUDA_IPC" in diagnose("cpu").checks["nixl"].advice


def test_a_link_slower_than_the_planner_assumes_is_warned_of():
    assert [judge_link(rate).status for rate in (25, 50)] == ["warning", "ok"]


def test_a_bad_device_is_refused(run):
    assert_one_line(run("doctor", "--device", "tpu"), "cpu, cuda or cuda:N")
