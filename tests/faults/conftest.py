from tests.test_engine import folder, make_engine
from tests.test_handover import engine

__all__ = ["engine", "folder", "make_engine"]
