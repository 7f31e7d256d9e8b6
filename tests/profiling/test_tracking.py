from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scalability_profiling.shared.error_text import redact
from scalability_profiling.shared.store.uri import resolve_tracking_uri


@pytest.mark.parametrize(
    ("given_uri", "expected"),
    [
        (None, "sqlite:///{cwd}/mlflow.db"),
        ("sqlite:///a/b.db", "sqlite:///{cwd}/a/b.db"),
        ("b.db", "sqlite:///{cwd}/b.db"),
        ("mlruns", "file://{cwd}/mlruns"),
        ("file:mlruns", "file://{cwd}/mlruns"),
        ("arn:aws:sagemaker:region:0:server/x", "arn:aws:sagemaker:region:0:server/x"),
        ("databricks", "databricks"),
        ("databricks-results", "file://{cwd}/databricks-results"),
        ("run:1/mlflow.db", "sqlite:///{cwd}/run:1/mlflow.db"),
        ("http://127.0.0.1:5000", "http://127.0.0.1:5000"),
    ],
)
def test_a_store_means_the_same_from_any_folder(given_uri, expected):
    assert resolve_tracking_uri(given_uri) == expected.format(cwd=Path.cwd())


def test_the_variable_supplies_the_credentials_that_we_do_not_store(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:pw@127.0.0.1:1")
    assert resolve_tracking_uri("http://127.0.0.1:1") == "http://me:pw@127.0.0.1:1"
    assert resolve_tracking_uri("http://127.0.0.1:2") == "http://127.0.0.1:2"


@given(st.text("abc123@:%!$", min_size=1))
def test_any_password_is_removed(password):
    assert redact(f"at postgresql://me:{password}@db/x failed") == "at postgresql://db/x failed"
