from tests.test_engine import make_engine
from tests.test_handover import engine

__all__ = ["engine", "make_engine"]
