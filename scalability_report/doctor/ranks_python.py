"""Check that another Python can record, by recording a tiny training under it."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.masking import known_secrets, mask
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from scalability_report.bundle import bundle_folder, python_script, write_bundle
from scalability_report.doctor.capability import Capability

_SUBJECT = "Ranks' Python"
_OUR_PREFIX = "scalability: "
#: A container's first start may unpack its image.
_TIMEOUT_S = 600
_TRAINING = """
import os, sys, time
import numpy, torch
for name in [name for name in os.environ if name.endswith(("RANK", "RANKID", "PROCID"))]:
    del os.environ[name]
os.environ.update(SCALABILITY_SPOOL=sys.argv[1], SCALABILITY_PUBLISH="later")
from scalability_profiling import Recorder
weights = torch.ones(64, 64, device="cuda" if torch.cuda.is_available() else "cpu")
with Recorder("doctor", profile=2) as recorder:
    for _ in recorder.steps(range(100)):
        (weights @ weights).sum().item()
        time.sleep(0.01)
"""


def check_python(words: Sequence[str], folder: Path) -> Capability:
    """Record under the Python that these words start, with temporary files in `folder`."""
    if shutil.which(words[0]) is None:
        found = mask(f"there is no program {words[0]}", known_secrets())
        return Capability(_SUBJECT, False, found, "Check the name, or load its module.")
    with tempfile.TemporaryDirectory(dir=folder, prefix=".scalability-") as name:
        bundle, spool = bundle_folder(Path(name)), Path(name, "spool")
        write_bundle(bundle)
        script = python_script([shlex.join(words)], bundle)
        try:
            done = subprocess.run(
                ["/bin/sh", "-c", script, "sh", "-c", _TRAINING, str(spool)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_S,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return Capability(_SUBJECT, False, "it did not end in 10 minutes", "Try it by hand.")
        if done.returncode:
            said = os.fsdecode(done.stderr).strip().rpartition("\n")[2].replace(name, str(folder))
            remedy = f"Give it Python 3.10 or later with torch and NumPy, and let it see {folder}."
            if said.startswith(_OUR_PREFIX):  # It goes on to a remedy, which has its own line here.
                said = said.removeprefix(_OUR_PREFIX).rsplit(". ", 1)[0]
            return Capability(_SUBJECT, False, mask(said, known_secrets()), remedy)
        try:
            info = JobReader(find_jobs(spool)[0]).read().info
        except InputError:
            remedy = f"Let it write {folder}, as a container does with --bind {folder}."
            return Capability(_SUBJECT, False, "it ran, but its recording did not arrive", remedy)
    versions = ", ".join(f"{package} {version}" for package, version in info.versions.items())
    if info.profile is None:
        found = f"it records ({versions}), but without a profile: {info.profile_reason}"
        return Capability(_SUBJECT, False, found, "Try again on an idle node, or use --no-profile.")
    energy = f"no GPU energy: {info.energy_reason}" if info.energy_reason else "GPU energy"
    if not (info.gpus or info.energy_reason):
        energy = "it saw no GPU"
    return Capability(_SUBJECT, True, f"it records, with a profile ({versions}); {energy}")
