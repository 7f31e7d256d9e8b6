"""Secrets in params, arguments and exceptions reach no spool, store, study folder or report."""

import json
import zlib
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from scalability_report import Study
from scalability_report.cli import main
from tests.faults.jobs import runs_of, sync
from tests.support.processes import run, write_script
from tests.support.recording import SPOOL, only_job, record_job
from tests.support.study import starts, write_probe

pytestmark = pytest.mark.faults


def files_with_a_secret(*folders):
    def content(path):
        if path.suffix == ".parquet":
            return str(pq.read_table(path).to_pylist())
        return path.read_bytes().decode("latin-1")

    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return [path for path in files if "hunter2" in content(path)]


def test_a_failing_script_leaves_no_secret_in_its_spool():
    script = write_script("""
        import os, sys
        from scalability_profiling import Recorder

        logger = {"neptune": {"api_token": "a-hunter2", "project": "mine"}}
        params = {"logger": logger, "argv": sys.argv[1:], "max_tokens": 512, "tokenizer": "gpt2"}
        with Recorder("x", params=params, run_name="lr=1,api_key=f-hunter2", profile=False):
            quoted = [logger["neptune"]["api_token"], sys.argv[3], os.environ["COMET_API_KEY"]]
            raise ValueError(f"refused {quoted} with password=g-hunter2")
    """)
    arguments = ["--wandb-key=b-hunter2", "--hub-token", "c-hunter2", "db.password=d-hunter2"]
    command = ["-m", "scalability_profiling.record", "--param=a.secret=h-hunter2", "--", script]
    done = run(*command, *arguments, check=False, COMET_API_KEY="e-hunter2", SCALABILITY_PUBLISH=0)
    assert "ValueError: refused ['a-hunter2', 'c-hunter2', 'e-hunter2']" in done.stderr
    assert files_with_a_secret(SPOOL) == []
    assert only_job().info.error == "ValueError: refused ['***', '***', '***'] with password=***"
    assert only_job().info.params == {
        "logger": "{'neptune': {'api_token': '***', 'project': 'mine'}}",
        "argv": "['--wandb-key=***', '--hub-token', '***', 'db.password=***']",
        "max_tokens": "512",
        "tokenizer": "gpt2",
        "a.secret": "***",
    }


def test_a_spool_that_holds_secrets_does_not_pass_them_on(clock, store):
    record_job(clock)
    record_job(clock, fail=True)
    for path in SPOOL.glob("*/*.spool"):
        records = [json.loads(line[9:]) for line in path.read_bytes().splitlines()]
        records[0]["info"]["params"] = {"wandb_key": "a-hunter2", "log": "{'token': 'b-hunter2'}"}
        if records[-1]["info"]["error"]:
            records[-1]["info"]["error"] = "ValueError: refused b-hunter2 and --api-key=c-hunter2"
        bodies = [json.dumps(record).encode() for record in records]
        path.write_bytes(b"".join(b"%08x %s\n" % (zlib.crc32(body), body) for body in bodies))
    sync(SPOOL, store)
    Study.from_spool(SPOOL).report("out")
    assert [one.data.params["wandb_key"] for one in runs_of(store, "synthetic")] == ["***"] * 2
    errors = {JobReader(folder).read().info.error for folder in find_jobs(SPOOL)}
    assert errors == {None, "ValueError: refused *** and --api-key=***"}
    assert sorted(files_with_a_secret(".")) == sorted(SPOOL.glob("*/*.spool"))


def test_a_study_launches_and_resumes_without_storing_its_secrets(store):
    write_probe()

    def study(key, *flags):
        arguments = [f"--wandb-key={key}", "--password", f"it's {key}", f"a.api_token={key}"]
        Path("study.toml").write_text(
            f'experiment = "x"\nscript = "train.py"\nout = "out"\nworkers = [1]\n'
            f'args = {json.dumps(arguments)}\nenv.HF_TOKEN = "{key}"\nparams.secret = "{key}"\n'
        )
        done = CliRunner().invoke(main, ["study", "study.toml", *flags], catch_exceptions=False)
        assert (done.exit_code, "hunter2" in done.output) == (0, False), done.output
        return arguments, key

    study("old-hunter2", "--dry-run", "--launcher=slurm", "--setup=export A_TOKEN=b-hunter2")
    given = [study("hunter2" + "0a" * 8), study("hunter2" + "1b" * 8, "--repeats=2")]
    assert [(note["arguments"], note["env"]["HF_TOKEN"]) for note in starts()] == given
    scripts_own = [Path("study.toml"), *Path().glob("start-*.json")]
    assert sorted(files_with_a_secret(".")) == sorted(scripts_own)
