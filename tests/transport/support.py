"""Random bytes, and the check that a transfer has left nothing behind."""

import pytest
import torch

from tests.support import wait_until

CPU = torch.device("cpu")
GUARD = 255
both_paths = pytest.mark.parametrize("path", ["staged", "direct"])


def noise(*shape, device=CPU):
    return torch.randint(0, GUARD, shape, dtype=torch.uint8).to(device)


def assert_released(exporter, importer, ticket):
    wait_until(lambda: exporter.finished() == [ticket])
    for end in (exporter, importer):
        wait_until(lambda end=end: (end.stats().pending, end.stats().slots_in_use) == (0, 0))
