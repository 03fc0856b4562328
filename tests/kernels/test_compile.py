"""Kernels compile for each kind of GPU, and fit it."""

import json
import re

import pytest

from tests.support import ROOT, run_python

# The most that a program may have, by compute capability: bytes of shared memory, columns of tensor memory.
LIMITS = {89: (99 * 1024, 0), 90: (227 * 1024, 0), 100: (227 * 1024, 512), 120: (99 * 1024, 0)}


def kernels_that_fit(capability, scope):
    result = run_python("-m", "tests.kernels.compile_for_gpu", capability, scope)
    assert result.returncode == 0, result.stderr[-3000:]
    needs, (shared, columns) = json.loads(result.stdout), LIMITS[capability]
    assert {name: need for name, need in needs.items() if need[0] > shared or need[1] > columns} == {}
    return set(needs)


def all_kernels():
    source = "".join(path.read_text() for path in (ROOT / "hisparse").rglob("*.py"))
    return set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))


def test_every_kernel_compiles_for_sm_90():
    assert kernels_that_fit(90, "kernels") == all_kernels()


@pytest.mark.long
def test_attention_fits_sm_100():
    assert "_attention_kernel" in kernels_that_fit(100, "attention")


@pytest.mark.long
@pytest.mark.parametrize("capability", LIMITS)
def test_every_tile_fits(capability):
    assert kernels_that_fit(capability, "tiles") == all_kernels()
