import json
import re

from tests.support import ROOT, run_python

HOPPER_SHARED_BYTES = 227 * 1024


def test_every_kernel_compiles_for_sm_90():
    result = run_python("-m", "tests.kernels.compile_for_hopper")
    assert result.returncode == 0, result.stderr[-3000:]
    shared_bytes = json.loads(result.stdout)
    source = "".join(path.read_text() for path in (ROOT / "hisparse").rglob("*.py"))
    assert set(shared_bytes) == set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))
    assert max(shared_bytes.values()) <= HOPPER_SHARED_BYTES
