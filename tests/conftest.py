"""Without a GPU, Triton kernels run in the interpreter. It must be chosen before they are imported."""

import gc
import os
from contextlib import ExitStack

import pytest
import torch

pytest.register_assert_rewrite("tests.caches", "tests.engines")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests import interpreter

    interpreter.use_hardware_rounding()
    interpreter.skip_idle_work()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (quick := item.get_closest_marker("long_except")) and not any(
            part in f"[{item.callspec.id}]" for part in quick.args
        ):
            item.add_marker("long")


def pytest_collection_finish():
    gc.freeze()  # Or else every full collection walks all of torch and transformers.


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def _device(name):
    if name == "interpreter" and HAS_GPU:
        pytest.skip("the interpreter is used only without a GPU")
    return torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")


@pytest.fixture(params=["interpreter", ON_GPU])
def triton_device(request):
    """A device on which Triton kernels run."""
    return _device(request.param)


@pytest.fixture(params=["cpu", ON_GPU])
def device(request):
    """A device with its usual kernels."""
    return _device(request.param)


@pytest.fixture(params=["torch", "interpreter", ON_GPU])
def backend(request):
    """A device and kernels for it, in every combination."""
    from hisparse.kernels.backend import TORCH, TRITON

    return _device(request.param), TORCH if request.param == "torch" else TRITON


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny checkpoint. It is quantised only beside a GPU: the CPU would widen its weights at every step."""
    from tests.support import TINY_MODEL, write_model

    return write_model(tmp_path_factory.mktemp("model"), HAS_GPU, **TINY_MODEL)


@pytest.fixture
def make_engine(folder, device):
    """Makes engines that compute in float32."""
    from hisparse import Engine, EngineSettings
    from tests.engines import EXACT

    return lambda **changes: Engine(folder, EngineSettings(**EXACT | {"device": device.type} | changes))


@pytest.fixture
def engine(folder, device):
    """Makes engines that offload and hand over in small chunks, and closes them after the test."""
    from hisparse import Engine, EngineSettings, TransferSettings

    with ExitStack() as stack:

        def engine(role="both", model=folder, transfer=(), **changes):
            options = {"max_context": 1100, "offload": "always", "device": device.type} | changes
            chunks = TransferSettings(**{"chunk_bytes": 16384, "path": "staged"} | dict(transfer))
            return stack.enter_context(Engine(model, EngineSettings(role=role, transfer=chunks, **options)))

        yield engine


@pytest.fixture
def reads_in_one_process(monkeypatch):
    """CUDA IPC serves only other processes, so two ends in this one need UCX's emulated READs."""
    if HAS_GPU:
        monkeypatch.setenv("UCX_PROTOS", "*")


@pytest.fixture
def run(capsys):
    """Runs the command line in this process: its exit status, standard output and standard error."""
    from hisparse.cli.main import main

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def broken_fetch(monkeypatch):
    from tests.support import break_fetches

    break_fetches(monkeypatch.setattr)
