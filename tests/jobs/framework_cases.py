"""One rank of the same training in each framework, whole and with a limit."""

import os

import pytest
import torch.distributed as dist

from scalability_profiling.integrations import script
from scalability_profiling.recording.supervision import RecordOptions
from tests.support import frameworks
from tests.support.clock import FakeClock

patch = pytest.MonkeyPatch()
patch.setattr(script, "_leave_job", lambda: None)  # All cases share one process group.
clock = FakeClock(patch)
dist.init_process_group("gloo")
for name in ("plain", "lightning", "pytorch_lightning", "accelerate", "transformers"):
    for limit in (None, 10):
        os.environ["SCALABILITY_SPOOL"] = f"{name}-{limit}"
        with script.supervised(RecordOptions("same", max_steps=limit, profile=False)):
            getattr(frameworks, name)(clock, within=True)
dist.destroy_process_group()
