"""A study's scripts hold no secret, and still give the shell the same words."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scalability_report import InputError
from scalability_report.launch import recipes, slurm
from scalability_report.launch.attempts import Attempt
from scalability_report.launch.hiding import Hider
from scalability_report.launch.spec import Slurm, Spec, Strategy


def shell(code, variables, program="bash"):
    environment = {"PATH": os.defpath, **variables}
    return subprocess.run([program, "-c", code], env=environment, capture_output=True, text=True)


@given(st.text(" $`'\"\\*=;\na"))
def test_the_script_gets_its_arguments_as_they_were(middle):
    value, hider = f"QQ{middle}QQ", Hider()
    words = [f"--wandb-key={value}", "--password", value, f"a.api_token={value}", middle]
    code = " ".join(["printf '%s\\0'", *hider.quote(words)])
    assert "QQ" not in code
    assert shell(code, hider.variables, "sh").stdout.split("\0")[:-1] == words


@pytest.mark.parametrize(
    "code",
    [
        "export HF_TOKEN=swordfish; echo $HF_TOKEN",
        "if true; then\n  SECRET='swordfish $x' TOKEN=\"a swordfish\" printenv SECRET TOKEN\nfi",
        "echo 'Authorization: Bearer swordfish' \"https://me:swordfish@host/x\"",
        "# it's a comment\necho login \\\n  --api-key swordfish|cat",
        'A_TOKEN=$(echo read) B_TOKEN="$PATH"; echo $A_TOKEN $B_TOKEN --token=swordfish',
        "cat <<'END'\ntoken: kept\nEND\necho password=swordfish",
    ],
)
def test_set_up_lines_do_the_same_without_their_secrets(code):
    hider = Hider()
    hidden = hider.script(code)
    assert "swordfish" not in hidden
    assert "swordfish" in shell(code, {}).stdout
    assert shell(hidden, hider.variables).stdout == shell(code, {}).stdout


def test_a_script_stops_if_its_secret_did_not_reach_it():
    done = shell(Hider().script("echo --token=swordfish"), {})
    assert (done.stdout, "must be passed on to the job" in done.stderr) == ("", True)


@pytest.mark.parametrize(
    ("directive", "added"),
    [
        ("", []),
        ("#SBATCH --export=ALL,A=1", []),
        ("#SBATCH --export=NONE", ["--export=HIDDEN"]),
        ("#SBATCH --export=A,B=1", ["--export=A,B=1,HIDDEN"]),
    ],
)
def test_sbatch_is_told_to_pass_the_secrets_on(directive, added, monkeypatch):
    Path("sbatch").write_text('#!/bin/sh\necho "$HIDDEN" "$@"')
    Path("sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    Path("job").write_text(f"#!/bin/bash\n{directive}\n")
    with Path("job").open() as lock:
        slurm.submit(Path("job"), [], Path("receipt"), lock.fileno(), {"HIDDEN": "value"})
    assert Path("receipt").read_text().split() == ["value", "--parsable", *added, "job"]


def test_a_study_whose_folder_has_its_secrets_from_an_earlier_release_goes_on():
    strategy = Strategy("a", ("t.py", "--token", "swordfish"), (1,), env={"HF_TOKEN": "swordfish"})
    setup = Slurm(setup=("export A_TOKEN=swordfish",))
    spec = Spec("x", (strategy,), Path(), Path(), launcher="slurm", slurm=setup)
    assert "swordfish" not in json.dumps(recipes.recipe(spec, strategy))
    before = {
        "the command": "t.py --token swordfish",
        "the variables": {"HF_TOKEN": "swordfish"},
        "slurm.setup": ["export A_TOKEN=swordfish"],
    }
    Path("job.json").write_text(json.dumps({"strategy": "a", "recipe": before, "files": {}}))
    recipes.check_unchanged(spec, [Attempt(Path())])


def test_a_setting_that_is_mistaken_for_a_secret_still_counts_as_a_change():
    def spec_with(dataset):
        strategy = Strategy("a", ("t.py", "--hf-key", dataset), (1,))
        return Spec("x", (strategy,), Path(), Path())

    first = spec_with("imagenet")
    facts = {"strategy": "a", "recipe": recipes.recipe(first, first.strategies[0]), "files": {}}
    Path("job.json").write_text(json.dumps(facts))
    assert "imagenet" not in Path("job.json").read_text()
    recipes.check_unchanged(first, [Attempt(Path())])
    with pytest.raises(InputError, match="masked as a secret"):
        recipes.check_unchanged(spec_with("cifar10"), [Attempt(Path())])
