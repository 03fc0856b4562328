import pytest

from tests.support import TINY_MODEL, write_model


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A whole checkpoint. Copy it before changing it."""
    return write_model(tmp_path_factory.mktemp("hostile") / "toy", True, **TINY_MODEL)
