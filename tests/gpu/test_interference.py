import re

import pytest
import torch

from tests.support.processes import scalability

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]


def test_a_gpu_is_loaded_for_the_stated_time():
    done = scalability("interfere", "--device", 0, "--duration", 5, "--workers", 2, check=True)
    assert re.match(r"Loaded GPU 0 for 5\.0 s: [\d,]+ products of 4096 × 4096", done.stdout)


def test_a_gpu_that_is_not_there_is_refused():
    done = scalability("interfere", "--device", torch.cuda.device_count(), "--duration", 1)
    assert (done.returncode, "There is no GPU" in done.stderr) == (2, True)
