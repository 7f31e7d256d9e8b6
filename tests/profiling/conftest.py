"""One rank on a simulated GPU. It trains on GPU 1 of 4, and never calls `set_device`."""

import contextlib

import pytest

from scalability_profiling import StragglerDetector
from tests.support.gpu.device import Node
from tests.support.gpu.jobs import simulated
from tests.support.gpu.kineto import Kineto
from tests.support.gpu.nccl import Fabric


@pytest.fixture
def node(monkeypatch):
    """The script's model is on the GPU already. Recorders start no publisher."""
    monkeypatch.setenv("SCALABILITY_PUBLISH", "0")
    for name in ("CUDA_VISIBLE_DEVICES", "TEARDOWN_CUPTI"):
        monkeypatch.delenv(name, raising=False)
    node = Node(own=1)
    with simulated(node):
        node.allocate(2**30)
        yield node


@pytest.fixture
def fabric(node):
    """Makes the rank the first of two. Its peer reaches each call at the same instant."""
    yield from _installed(Fabric(node))


@pytest.fixture
def kineto(node):
    yield from _installed(Kineto(node))


@pytest.fixture
def gpu_detector(node):
    detector = StragglerDetector()
    detector.configure(1, 0, port=None, enabled=True)
    yield detector
    detector.close()


def _installed(part):
    with contextlib.ExitStack() as stack:
        part.install(stack)
        yield part
