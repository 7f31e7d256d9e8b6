"""Credentials reach the server, and nothing else."""

import base64
import json
from pathlib import Path

import pytest

from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.shared.store.settings import configure_process
from scalability_report import Study
from tests.faults.jobs import assert_whole, only_run, sync
from tests.support.processes import scalability
from tests.support.server import free_port

pytestmark = pytest.mark.faults

RIGHT, WRONG = "right-hunter2", "wrong-hunter2"


def basic(password):
    return base64.b64encode(f"me:{password}".encode()).decode()


def assert_no_secret(*texts):
    files = [path for path in Path().rglob("*") if path.is_file()]
    contents = {path: path.read_bytes().decode("latin-1") for path in files}
    for where, text in [*contents.items(), *zip(texts, texts, strict=True)]:
        assert not any(secret in text for secret in ("hunter2", basic(RIGHT), basic(WRONG))), where


@pytest.fixture
def guarded(proxy):
    """The address of a server that asks for credentials."""
    accepted = (f"Basic {basic(RIGHT)}", f"Bearer {RIGHT}")
    return proxy(lambda request: None if request.headers["Authorization"] in accepted else 401).uri


def test_right_credentials_are_used_and_never_kept(service, guarded, node):
    uri = guarded.replace("//", f"//me:{RIGHT}@")
    params = {"store": uri, "MLFLOW_TRACKING_TOKEN": RIGHT, "data": f"s3://b?access_token={RIGHT}"}
    job = node("job", "right", uri, KEYWORDS=json.dumps({"params": params}))
    job.finish().await_publisher()
    assert_whole(service, "right", job.spool)
    Study.from_mlflow("right", tracking_uri=uri).report("out")
    assert_no_secret(str(only_run(service, "right")), *sync(job.spool, uri))


def test_wrong_credentials_are_named_as_the_cause_and_never_kept(service, guarded, node):
    uri = guarded.replace("//", f"//me:{WRONG}@")
    job = node("job", "wrong", uri).finish().await_publisher()
    assert "refusing the credentials" in next(job.spool.glob("*/publisher.json")).read_text()
    refused = scalability("report", "--experiment=wrong", f"--tracking-uri={uri}")
    assert (refused.returncode, "401" in refused.stderr) == (1, True)
    done = scalability("sync", job.spool, MLFLOW_TRACKING_TOKEN=RIGHT, check=True)
    assert_whole(service, "wrong", job.spool)
    assert_no_secret(refused.stdout, refused.stderr, done.stdout, done.stderr)


@pytest.mark.parametrize(
    ("uri", "variables"),
    [
        ("{guarded}", {"MLFLOW_TRACKING_USERNAME": "me", "MLFLOW_TRACKING_PASSWORD": WRONG}),
        ("{guarded}", {"MLFLOW_TRACKING_TOKEN": WRONG}),
        ("{guarded}", {"MLFLOW_TRACKING_TOKEN": f"{RIGHT}\n"}),
        ("{guarded}?api_key=wrong-hunter2", {}),
        ("postgresql+unknown://me:wrong/hunter2@127.0.0.1:{closed}/mlflow", {}),
    ],
)
def test_no_error_quotes_credentials(guarded, node, monkeypatch, uri, variables):
    uri = uri.format(guarded=guarded, closed=free_port())
    job = node("job", "quoted", KEYWORDS=json.dumps({"tracking_uri": uri})).finish()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    configure_process()
    (outcome,) = sync_spool(job.spool, uri)
    assert outcome.fault == "store"
    assert_no_secret(outcome.message)


@pytest.mark.parametrize("status", [400, 502])
def test_a_reply_that_quotes_credentials_is_not_passed_on(proxy, node, status):
    uri = proxy(lambda _: status).uri.replace("//", f"//me:{RIGHT}@")
    configure_process()
    (outcome,) = sync_spool(node("job", "echoed").finish().spool, uri)
    assert str(status) in outcome.message
    assert_no_secret(outcome.message)
