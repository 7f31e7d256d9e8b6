"""What a study would launch, and what it refuses, without launching anything."""

import os
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from scalability_report.cli import main
from scalability_report.launch import inputs
from scalability_report.launch.placeholders import fill
from scalability_report.launch.recipes import recipe
from scalability_report.launch.settings import make_spec
from scalability_report.launch.spec import Slurm, slug

HEAD = 'experiment = "x"\nscript = "train.py"\n'
VALID = HEAD + "workers = [1, 2]\n"


@pytest.fixture(autouse=True)
def script():
    Path("train.py").write_text("")


def study(*arguments):
    return CliRunner().invoke(main, ["study", *arguments])


def preview(text, *flags, encoding="utf-8"):
    Path("study.toml").write_text(text, encoding)
    return study("study.toml", "--dry-run", *flags)


def trainings(done):
    lines = [line for line in done.stdout.splitlines() if line.startswith("  -- ")]
    return [shlex.split(line)[2:] for line in lines]


def test_repeats_are_interleaved_and_each_strategy_has_its_arguments():
    done = preview(
        VALID + 'repeats = 2\nargs = ["{workers * 100}"]\n[strategies.a]\nargs = [0.5]\n'
        '[strategies.b]\nworkers = [2]\nargs = ["--batch={512 / workers}"]\n'
    )
    assert trainings(done) == [["100", "0.5"], ["200", "0.5"], ["200", "--batch=256"]] * 2
    assert sorted(os.listdir()) == ["study.toml", "train.py"]  # noqa: PTH208


def test_flags_replace_the_files_values():
    text = VALID + '[strategies.a]\nworkers = [8]\nargs = ["{workers}"]\nmax_steps = 5\n'
    done = preview(text, "--workers=3", "--max-steps={workers*7}")
    assert trainings(done) == [["3"]]
    assert "--max-steps=21" in done.stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(encoding):
    done = preview((VALID + 'args = ["é"]\n').replace("\n", "\r\n"), encoding=encoding)
    assert trainings(done) == [["é"], ["é"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEAD, "workers: it is missing"),
        (HEAD + "workers = [1, 0]", "workers: give numbers"),
        (HEAD + "workers = [true]", "workers: give numbers"),
        (VALID + "repeat = 2", "repeat: there is no such key here. Did you mean “repeats”"),
        (VALID + "repeats = 1.5", "repeats: give a whole number"),
        (VALID + "timeout = nan", "timeout: give a number of seconds"),
        (VALID + 'launcher = "pbs"', "launcher: give torchrun"),
        (VALID + 'args = "--lr 1"', "args: give a list"),
        (VALID + 'max_steps = "many"', "max_steps: give a whole number"),
        (VALID + 'account = "a"', "account: there is no such key here. It belongs under [slurm]"),
        (VALID + '[env]\nRANK = "0"', "env.RANK: the study sets"),
        (VALID + '[strategies.a]\nargs = ["{worker}"]', "strategies.a.args: {worker} is not"),
        (VALID + '[strategies.a]\nargs = ["{5/workers}"]', "args: {5/workers} is 2.5 for 2"),
        (VALID + '[strategies.a]\nargs = ["{workers+1}"]', "args: {workers+1} can only use"),
        (VALID + '[strategies.a]\nscript = "no.py"', "strategies.a.script: there is no file"),
        (VALID + '[[strategies]]\nname = "a"', "strategies: give a table"),
        (VALID + '[slurm]\ntime = "2h"', "slurm.time: give a limit"),
        (VALID + '[slurm]\naccount = "a\\nrm x"', "slurm.account: give one line"),
        (VALID + '[slurm]\noptions = ["--arr=1-9"]', "slurm.options: --arr cannot be set"),
        (VALID + '[slurm]\ntemplate = "train.py"', "slurm.template: its first line"),
        (VALID + '[report]\nforecast = "lots"', "report.forecast: "),
        (VALID + '[report]\nformats = ["gif"]', "report.formats: "),
        (VALID + '[report]\nepochs = 5\nruns = 2\nformats = ["gif"]', "report.formats: "),
        (VALID + '[report]\nepochs = 5\ncurrency = "EUR"', "report.currency: "),
        (VALID + "[report]\nwarmup_epochs = -1", "report.warmup_epochs: "),
        (VALID + "workers = 2", "line 4"),
    ],
)
def test_a_mistake_is_reported_with_its_key(text, expected):
    done = preview(text + "\n")
    assert (done.exit_code, done.stdout) == (2, "")
    assert "study.toml" in done.stderr
    assert expected in done.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("train.py --epochs 3", "-- and then the script"),
        ("-- python train.py", "leave out python"),
        ("--account a -- train.py", "--account: it needs --launcher slurm"),
        ("--param a -- train.py", "--param: give KEY=VALUE"),
        ("-- train.py {master_adr}", "Did you mean “master_addr”"),
        ("-- train.py --to={master-port}", "“master_port”"),
        ("-- train.py {512/WORKERS}", "Did you mean “workers”"),
        ("--param a={repaet} -- train.py", "Did you mean “repeat”"),
        ("--axis width=1,2 -- train.py {widht}", "Did you mean “width”"),
        ("--forecast 0 -- train.py", "--forecast takes"),
    ],
)
def test_a_wrong_command_launches_nothing(words, expected):
    done = study("--experiment=x", "--workers=1", *words.split())
    assert done.exit_code == 2
    assert expected in done.stderr
    assert not Path("scalability-study").exists()


def test_doubled_braces_in_a_file_reach_the_script_single():
    Path("braces.py").touch()
    text = "{{epoch}}-{{workers}}-{workers}"
    values = {"experiment": "x", "script": "braces.py", "workers": [2], "profile_steps": 6}
    spec = make_spec({**values, "args": [text], "env": {"A": text}, "params": {"a": text}}, {})
    (strategy,) = spec.strategies
    for kept in (strategy.command[1], strategy.env["A"], strategy.params["a"]):
        assert fill(kept, {"workers": 2}, strict=False) == "{epoch}-{workers}-2"
    assert strategy.recording == ("--profile-steps=6",)


def test_other_braces_are_the_users_own():
    shell = ("${workers}", "${worker}", "{1..4}", "{worker,server}", "{}", "awk '{print $1}'")
    for text in ('{"worker": {"b": 1}}', *shell, "{epoch:02d}", "{step}", "{mode}", "{rank}"):
        assert fill(text, {"workers": 2}, strict=False) == text
    assert fill("{{workers}} {{step}} {workers}", {"workers": 2}, strict=True) == (
        "{workers} {step} 2"
    )


def test_doubled_braces_let_a_near_miss_of_a_placeholder_through():
    done = study("--experiment=x", "--workers=1", "--dry-run", "--", "train.py", "{{worker}}")
    assert trainings(done) == [["{worker}"]]
    assert trainings(preview(VALID + 'args = ["{{worker}}"]')) == [["{worker}"]] * 2


def test_a_mistyped_placeholder_in_a_set_up_line_is_refused():
    done = preview(VALID + '[slurm]\nsetup = ["echo {workers_per_nod}"]')
    assert (done.exit_code, done.stdout) == (2, "")
    assert "Did you mean “workers_per_node”" in done.stderr


def test_workers_are_spread_evenly_over_the_fewest_nodes():
    layouts = [Slurm(gpus_per_node=4).layout(size) for size in (1, 4, 5, 6, 8, 9)]
    assert layouts == [(1, 1), (1, 4), (2, 3), (2, 3), (2, 4), (3, 3)]


def test_names_that_differ_get_folders_that_differ():
    names = ["a b", "a-b", "A-B", "a/b", "..", "模型", "模"]
    assert len({slug(name).lower() for name in names}) == len(names)


def test_a_template_keeps_its_lines_and_the_studys_directives_come_last():
    Path("own.sh").write_text(
        "#!/bin/bash -l\n#SBATCH --nodes=9\n#SBATCH -A mine\n\necho {nodes} ${X}\n{command}\nbye\n"
    )
    text = '[slurm]\ntemplate = "own.sh"\ngpus_per_node = 4\nsetup = ["load"]\ntime = 00:10:00\n'
    job, report = preview(VALID + text, "--workers=6").stdout.split("### The report")
    order = ["-A mine", "--nodes=2", "--time=00:10:00", "--gres=gpu:3", "echo 2 ${X}", "\nload\n"]
    places = [job.index(part) for part in [*order, "\nsrun ", "\nbye\n"]]
    assert places == sorted(places)
    assert "--nodes=9" not in job
    assert "#SBATCH --account=mine" in report
    assert "gpu" not in report


def test_no_script_holds_the_stores_password():
    done = preview(VALID + "[slurm]\n", "--tracking-uri=http://me:hunter2@127.0.0.1:9")
    assert "http://127.0.0.1:9" in done.stdout
    assert "hunter2" not in done.output


def test_the_modules_that_a_script_imports_from_its_folder_are_watched():
    Path("net").mkdir()
    Path("train.py").write_text("import os\nfrom net.big import Model\n")
    Path("net/big.py").write_text("from . import layers\n")
    Path("net/layers.py").write_text("import train\n")
    Path("unused.py").write_text("")
    for command in (["train.py"], ["-m", "net.big"]):
        found = inputs.take_digests(inputs.find_code(command, Path.cwd()), Path.cwd())
        assert sorted(found) == ["net/big.py", "net/layers.py", "train.py"]


def test_a_strategy_and_then_the_flag_replace_the_way_to_record_collectives():
    text = HEAD + 'workers = [2]\ncollectives = "timed"\n[strategies.a]\n'
    text += '[strategies.b]\ncollectives = "off"\n[strategies.c]\ncollectives = false\n'
    text += '[strategies.d]\ncollectives = "on"\n'

    def modes(*flags):
        scripts = preview(text, *flags).stdout.split("scalability_profiling.record")[1:]
        return [re.findall(r"--collectives=(\w+)", script) for script in scripts]

    assert modes() == [["timed"], ["off"], ["off"], []]
    assert modes("--collectives=timed") == [["timed"]] * 4


@pytest.mark.parametrize("value", ['"all"', "1", '["on"]'])
def test_an_unknown_way_to_record_collectives_is_refused(value):
    done = preview(VALID + f"collectives = {value}")
    assert done.exit_code == 2
    assert "collectives: give on, off or timed" in done.stderr


@pytest.mark.parametrize("stated", [{}, {"collectives": "on"}, {"collectives": True}])
def test_recording_collectives_as_by_default_is_no_change_to_a_study(stated):
    values = {"experiment": "x", "script": "train.py", "workers": [2], "max_steps": 5}
    spec = make_spec(values | stated, {})
    assert recipe(spec, spec.strategies[0]) == {
        "the experiment": "x",
        "the command": "train.py",
        "the recording options": "--max-steps=5",
        "the variables": {},
        "the threads": spec.threads,
        "the launcher": "torchrun",
    }
