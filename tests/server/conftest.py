import pytest

from hisparse import Engine, EngineSettings
from tests.engines import EXACT
from tests.servers import serving


@pytest.fixture(scope="module")
def local(folder):
    """A server in this process, whose tokens do not depend on the batch."""
    with Engine(folder, EngineSettings(**EXACT, device="cpu")) as engine, serving(engine) as server:
        yield server
