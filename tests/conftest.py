import gc
import importlib.util
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from scalability_profiling.integrations import script
from tests.support.clock import FakeClock
from tests.support.server import mlflow_server

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=80,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# A shell's background job ignores SIGINT, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
_LAUNCHERS = ("SLURM_", "OMPI_", "PMI_", "TORCHELASTIC_", "MASTER_", "SCALABILITY_")
for _name in list(os.environ):
    if _name.startswith((*_LAUNCHERS, "MLFLOW_TRACKING", "RANK", "LOCAL_", "WORLD_SIZE")):
        del os.environ[_name]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working directory, and leaves the environment as it found it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCALABILITY_CACHE", str(tmp_path / "cache"))
    before = dict(os.environ)
    gc.freeze()  # A recording looks through the process's objects, of which pytest has millions.
    yield
    gc.unfreeze()
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True, scope="session")
def no_silent_exit():
    """A script that a limit ends may end its process with status 0, which here is pytest's."""
    pid, exit_now = os.getpid(), os._exit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script, "GRACE_S", 86_400)
        patch.setattr(os, "_exit", lambda code: exit_now(code or int(os.getpid() == pid)))
        yield


@pytest.fixture
def clock(monkeypatch):
    """Recorders in this process read a clock that the test moves, and start no publisher."""
    monkeypatch.setenv("SCALABILITY_PUBLISH", "0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return FakeClock(monkeypatch)


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    """A folder for LD_LIBRARY_PATH that holds a stand-in for NVIDIA's management library."""
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).parent / "support" / "nvml.c"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    return folder


@pytest.fixture(scope="session")
def rocm(tmp_path_factory):
    """A folder for ROCM_PATH that holds a stand-in for AMD's management library."""
    folder = tmp_path_factory.mktemp("rocm")
    source = (Path(__file__).parent / "support" / "amdsmi.c").read_text()
    wrapper = Path(importlib.util.find_spec("amdsmi").origin).with_name("amdsmi_wrapper.py")
    for name in set(re.findall(r"\.so'\]\.(\w+)", wrapper.read_text())):
        source += "" if f" {name}(" in source else f"int {name}(void) {{ return 2; }}\n"
    (folder / "lib").mkdir()
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "lib/libamd_smi.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """The bytes of a new MLflow database. Creating one takes seconds."""
    from scalability_profiling.shared.store.opening import open_client

    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    open_client(f"sqlite:///{path}")
    return path.read_bytes()


@pytest.fixture
def store(tmp_path, empty_store):
    """The URI of an empty store in the default place."""
    (tmp_path / "mlflow.db").write_bytes(empty_store)
    return f"sqlite:///{tmp_path / 'mlflow.db'}"


@pytest.fixture(scope="session")
def server(tmp_path_factory, empty_store):
    folder = tmp_path_factory.mktemp("server")
    (folder / "mlflow.db").write_bytes(empty_store)
    with mlflow_server(folder) as uri:
        yield uri


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no reference data at {folder}")
    return folder
