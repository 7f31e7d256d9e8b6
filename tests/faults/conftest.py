import contextlib
import os
import subprocess

import pytest

from tests.faults.jobs import Node
from tests.faults.postgres import find_programs, postgres
from tests.faults.proxy import Proxy
from tests.support.server import mlflow_server


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def database():
    programs = find_programs() or unavailable("PostgreSQL is not installed")
    with postgres(programs) as uri:
        yield uri


@pytest.fixture(scope="session")
def service(database, tmp_path_factory):
    """A real `mlflow server` on PostgreSQL, with proxied artifacts."""
    with mlflow_server(tmp_path_factory.mktemp("service"), database) as uri:
        yield uri


@pytest.fixture
def proxy(service):
    with contextlib.ExitStack() as stack:

        def start(*fault):
            stack.callback((started := Proxy(service, *fault)).stop)
            return started

        yield start


@pytest.fixture
def node():
    """Starts a `Node`. Its ranks and publishers end with the test."""
    nodes = []

    def start(*arguments, **keywords):
        nodes.append(Node(*arguments, **keywords))
        return nodes[-1]

    yield start
    for started in nodes:
        started.kill()
        started.kill_publisher()


@pytest.fixture(scope="session")
def with_own_mounts():
    """The start of a command whose mounts no other process sees."""
    command = ["unshare", "--user", "--map-root-user", "--mount"]
    with contextlib.suppress(OSError):
        if subprocess.run([*command, "true"], check=False).returncode == 0:
            return command
    return unavailable("unshare cannot make a mount namespace")
