"""What this machine's Linux can do."""

import platform
import re
from pathlib import Path

import pytest


def _mode(setting):
    path = Path("/sys/kernel/mm/transparent_hugepage", setting)
    return re.search(r"\[(\w+)\]", path.read_text())[1] if path.exists() else None


needs_huge_pages = pytest.mark.skipif(
    tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 1)
    or _mode("enabled") in (None, "never")
    or _mode("shmem_enabled") == "deny",
    reason="needs transparent huge pages and Linux 6.1",
)
