"""A Python that has only torch and NumPy, and a wrapper that hides things as a container does."""

import importlib.metadata
import shlex
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement


def make_bare_python(folder):
    """Return the interpreter of a new virtual environment, with links to the two packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    wanted = ["torch", "numpy"]
    for name in wanted:
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        needs = map(Requirement, package.requires or ())
        wanted += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    python = folder / "bin" / "python"
    for absent in ("msgspec", "mlflow", "pynvml", "scalability_profiling"):
        trial = subprocess.run([python, "-I", "-c", f"import {absent}"], capture_output=True)
        assert trial.returncode, f"{absent} can be imported"
    return python


def contained(python, *, hidden=None, keep=()):
    """Return words for --python that clear the environment but for `keep`, and hide a folder."""
    kept = " ".join(f'{name}="${name}"' for name in keep)
    start = f'exec env -i PATH=/usr/bin:/bin {kept} {shlex.quote(str(python))} "$@"'
    if hidden is None:
        return shlex.join(["/bin/sh", "-c", start, "sh"])
    script = f"mount -t tmpfs none {shlex.quote(str(Path(hidden).resolve()))} && {start}"
    return shlex.join(["unshare", "--map-root-user", "--mount", "/bin/sh", "-c", script, "sh"])
