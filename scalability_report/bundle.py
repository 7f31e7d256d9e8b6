"""Take the training side along to a Python that has only torch and NumPy, as in a container."""

from __future__ import annotations

import hashlib
import importlib.util
import shlex
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

import scalability_profiling
from scalability_profiling.errors import InputError
from scalability_profiling.meters.nvml import BUNDLED_BINDINGS

#: What a study's ranks run before the recorder.
_LAUNCH_MODULES = ("__init__", "attempts", "inputs", "rank")
_MAIN = b'''\
"""Record a training script: python THIS_FOLDER [options] -- train.py"""

import os
import sys

if sys.version_info < (3, 10):
    sys.exit("scalability: this is Python %d.%d. Use 3.10 or later." % sys.version_info[:2])
here = sys.path[0] = os.path.abspath(sys.path[0])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [here, os.environ.get("PYTHONPATH")]))
os.execv(sys.executable, [sys.executable, "-m", "scalability_profiling.record"] + sys.argv[1:])
'''
# This runs under the user's words, where nothing of ours may be visible and Python may be old.
_BOOTSTRAP = """\
import importlib.util, os, sys
bundle, variables = sys.argv[1:3]
if sys.version_info < (3, 10):
    sys.exit("scalability: --python gives Python %d.%d. Use 3.10 or later." % sys.version_info[:2])
if not os.path.isdir(bundle):
    folder = os.path.dirname(os.path.dirname(bundle))
    sys.exit("scalability: the ranks cannot see %s. Bind it at the same path in --python, "
             "such as with --bind %s, or name a folder that they share." % (folder, folder))
for name in ("torch", "numpy"):
    if importlib.util.find_spec(name) is None:
        sys.exit("scalability: --python gives %s, which has no %s. Name a Python with torch and "
                 "NumPy, or load its module first." % (sys.executable, name))
for line in variables.splitlines():
    name, _, value = line.partition("=")
    os.environ.setdefault(name, value)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [bundle, os.environ.get("PYTHONPATH")]))
os.environ["SCALABILITY_PYTHON"] = sys.executable
if sys.flags.no_user_site:
    os.environ["PYTHONNOUSERSITE"] = "1"
os.execv(sys.executable, [sys.executable] + sys.argv[3:])
"""
#: A container may clear the environment. These place a rank, and hold no secret, so they may go
#: along as an argument, which other users can list.
_PLACING = (
    "SLURM_(PROCID|LOCALID|NODEID|NTASKS|NNODES|NODELIST|JOB_(ID|NAME|NODELIST|NUM_NODES)"
    "|NTASKS_PER_NODE|CLUSTER_NAME|RESTART_COUNT|STEP_(ID|NUM_TASKS|TASKS_PER_NODE))"
    "|(OMPI_COMM_WORLD|MV2_COMM_WORLD|PALS|PMI)_(LOCAL_)?(RANK|RANKID|SIZE)|PALS_APID"
    "|MPI_LOCAL(RANKID|NRANKS)|MASTER_(ADDR|PORT)|(GLOO|NCCL)_SOCKET_IFNAME"
    "|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|OMP_NUM_THREADS"
)


def bundle_folder(parent: Path) -> Path:
    """Return where this release's bundle goes. Queued jobs keep theirs through an upgrade."""
    digest = hashlib.sha256(b"".join(_files().values())).hexdigest()
    return parent / "training-side" / digest[:12]


def write_bundle(folder: Path) -> None:
    """Copy the training side and pynvml, which are plain Python, into a new or empty folder."""
    draft = folder.with_name(f".{uuid.uuid4().hex}")
    try:
        for name, content in _files().items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        draft.rename(folder)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise InputError(
            f"The training side cannot go into {folder} ({error.strerror}). Name a new or "
            "empty folder that you may write."
        ) from None


def python_script(words: Sequence[str], bundle: Path) -> str:
    """Return a shell script that passes its arguments to the user's Python, with the bundle.

    `words` start that Python, and are quoted for the shell.
    """
    return (
        "#!/bin/sh\n"
        f"variables=$(env | grep -E '^({_PLACING})=')\n"
        f"exec {' '.join(words)} -c {shlex.quote(_BOOTSTRAP)} "
        f'{shlex.quote(str(bundle))} "$variables" "$@"\n'
    )


def split_words(text: str, base: Path) -> tuple[str, ...]:
    """Return the words of `--python`. A program's relative path starts at `base`.

    Raises ValueError if a quote is not closed.
    """
    words = [str(Path(w).expanduser()) if w.startswith("~/") else w for w in shlex.split(text)]
    if not words:
        raise ValueError("It is empty")
    if "/" in words[0]:  # Not resolved, since a virtual environment's python is a link.
        words[0] = str(base.absolute() / words[0])
    return tuple(words)


def _files() -> dict[str, bytes]:
    """Return the content of the bundle's files by their paths in it."""
    training, ours = Path(scalability_profiling.__file__).parent, Path(__file__).parent
    sources = {str(p.relative_to(training.parent)): p for p in sorted(training.rglob("*.py"))}
    for name in ("__init__", *(f"launch/{module}" for module in _LAUNCH_MODULES)):
        sources[f"{ours.name}/{name}.py"] = ours / f"{name}.py"
    if (bindings := importlib.util.find_spec("pynvml")) and bindings.origin:
        sources[f"{BUNDLED_BINDINGS.replace('.', '/')}.py"] = Path(bindings.origin)
    return {"__main__.py": _MAIN, **{name: path.read_bytes() for name, path in sources.items()}}
