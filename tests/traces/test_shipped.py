"""The traces that are found by name."""

import hashlib

import numpy as np
import pytest

from hisparse.traces.replies import load_traces
from hisparse.traces.trace import SHIPPED, load_trace
from tests.support import small_layout

# SHA-256 of the selections as they were recorded, as little-endian int32.
DIGESTS = {"code": "b8ffe835ea593f4b", "legal": "318ade8561cb184e", "manual": "4a34fa4e1dec8cc0"}


def test_the_shipped_traces_are_those_that_were_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tuple(DIGESTS) == SHIPPED
    for name, digest in DIGESTS.items():
        trace = load_trace(name)
        assert trace.topk.shape == (512, 7, 512) and trace.rows.tolist() == list(range(7681, 8193))
        assert hashlib.sha256(trace.topk).hexdigest().startswith(digest)


def test_the_sample_is_a_cut_of_code():
    assert np.array_equal(load_trace("sample").topk, load_trace("code").topk[:160, [1, 4]])


@pytest.mark.parametrize("name", ["sample", "legal"])
def test_a_file_of_the_same_name_wins_but_a_folder_does_not(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    assert load_traces(name, small_layout())[0].rows[0] == 7681
    (tmp_path / name).rmdir()
    with open(name, "wb") as file:
        np.savez(file, topk=[[[2]]], rows=[3])
    assert load_traces(name, small_layout())[0].topk.tolist() == [[[2]]]
