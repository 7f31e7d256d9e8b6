"""What a study would ask of a computing centre, without launching anything."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from scalability_report.cli import main
from scalability_report.doctor import file_systems
from scalability_report.launch import directives, slurm
from scalability_report.launch.allocation import read_host_file

SLURM = ["--launcher=slurm", "--gpus-per-node=4"]


def preview(*flags, template=None, arguments=()):
    Path("train.py").touch()
    if template is not None:
        lines = "".join(f"#SBATCH {line}\n" for line in template)
        Path("job.sh").write_text(f"#!/bin/bash\n{lines}{{command}}\n")
        flags = (*flags, "--template=job.sh")
    words = ["study", "--experiment=x", "--dry-run", *flags, "--", "train.py", *arguments]
    return CliRunner().invoke(main, words, catch_exceptions=False)


def requests(done, *kinds):
    job = done.stdout.partition("### The report")[0]
    lines = [line[8:] for line in job.splitlines() if line.startswith("#SBATCH ")]
    lines = [line for line in lines if "=/" not in line]  # Paths hold the test's name.
    return sorted(line for line in lines if any(kind in line for kind in kinds))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ([], ["--gres=gpu:3"]),
        (["--gres=gpu:a100:2"], ["--gres=gpu:a100:3"]),
        (["--gres gpu:h100"], ["--gres=gpu:h100:3"]),
        (["--gres=nvme:100,gpu:1g.5gb:4  # mine"], ["--gres=nvme:100,gpu:1g.5gb:3"]),
        (["--gres=nvme:100"], ["--gres=nvme:100,gpu:3"]),
        (["--gpus-per-node=a100:4"], ["--gpus-per-node=a100:3"]),
        (["--gpus-per-node=4", "--gres=gpu:4"], ["--gpus-per-node=3"]),
        (["-J mine -G v100:8"], ["--gpus=v100:6"]),
        (["--gpus-per-task=1"], ["--gpus-per-task=1"]),
        (["--gres=gpu:a100:{workers_per_node}"], ["--gres=gpu:a100:3"]),
    ],
)
def test_gpus_are_asked_for_once_in_the_templates_way(template, expected):
    done = preview(*SLURM, "--workers=6", template=template)
    assert requests(done, "gpu", "gres", "-G") == expected


def test_an_option_that_asks_for_gpus_replaces_the_templates_request():
    flags = [*SLURM, "--workers=2", "--sbatch-option=--gpus-per-task=1"]
    assert requests(preview(*flags, template=["--gres=gpu:4"]), "gpu") == ["--gpus-per-task=1"]


def test_a_templates_gpus_give_the_workers_of_a_node():
    done = preview("--launcher=slurm", "--workers=8", template=["--gres=gpu:a100:4", "-N 1"])
    assert requests(done, "gpu", "nodes", "-N") == ["--gres=gpu:a100:4", "--nodes=2"]


@pytest.mark.parametrize(
    ("flags", "template", "expected"),
    [
        ([], [], []),
        (["--threads=4"], ["--cpus-per-gpu=8"], ["--cpus-per-gpu=8"]),
        (["--threads=4", "--sbatch-option=--cpus-per-gpu=8"], ["-c 2"], ["--cpus-per-gpu=8"]),
        (["--cpus-per-worker=3"], ["--cpus-per-gpu=8"], ["--cpus-per-task=3"]),
    ],
)
def test_cpus_are_asked_for_once(flags, template, expected):
    done = preview(*SLURM, "--workers=2", *flags, template=template)
    assert requests(done, "cpus", "-c ") == expected


@pytest.mark.parametrize(("listed", "share"), [("32", 8), ("80(x16),2", 20), ("2", 1)])
def test_a_rank_gets_its_share_of_a_node_at_every_size(listed, share):
    lines = preview(*SLURM, "--workers=1,8").stdout.splitlines()
    (line,) = {line for line in lines if line.startswith("cpus=")}
    said = subprocess.check_output(
        ["sh", "-c", f"{line}; echo $cpus"], env={"SLURM_JOB_CPUS_PER_NODE": listed}
    )
    assert int(said) == share


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        # Whole nodes: 4, 4 and 8 GPUs, twice each, for half an hour.
        ([*SLURM, "--time=30", "--repeats=2"], "At most 16 GPU-hours"),
        ([*SLURM, "--time=1:00:00", "--no-exclusive"], "At most 11 GPU-hours"),
        ([*SLURM, "--timeout=840"], "At most 4 GPU-hours"),
        ([*SLURM, "--time=2:00:00", "--one-allocation"], "At most 16 GPU-hours"),
        (["--timeout=3600"], "At most 11 worker-hours"),
        (SLURM, "Nothing limits the cost. With --time"),
    ],
)
def test_a_dry_run_gives_the_most_that_a_study_can_cost(flags, expected):
    assert preview("--workers=1,2,8", *flags).stdout.splitlines()[-1].startswith(expected)


@pytest.mark.parametrize(
    ("flags", "template", "gpus"),
    [
        # The GPUs that the jobs of 1 and of 8 workers hold together.
        ([], ["--gpus-per-task=1", "--ntasks-per-node=4"], 4 + 8),
        ([], ["--gpus-per-task=2", "--ntasks-per-node=2"], 4 + 16),
        ([], ["--gpus=8", "-N 2"], 4 + 8),
        (["--workers-per-node=4"], ["--gpus-per-node=8"], 8 + 16),
        ([*SLURM, "--no-exclusive", "--sbatch-option=--gres=gpu:a100:4"], [], 4 + 8),
        ([*SLURM, "--no-exclusive"], ["--exclusive"], 1 + 8),
    ],
)
def test_the_cost_counts_the_gpus_that_the_scripts_ask_for(flags, template, gpus):
    done = preview("--launcher=slurm", "--workers=1,8", "--time=60", *flags, template=template)
    assert done.stdout.splitlines()[-1].startswith(f"At most {gpus} GPU-hours")


def test_the_cost_says_when_idle_gpus_are_not_counted():
    done = preview("--launcher=slurm", "--workers=1,8", "--time=60")
    assert "Add --gpus-per-node" in done.stdout.splitlines()[-1]


def test_the_time_that_is_left_bounds_the_cost_under_pbs():
    Path("hosts").write_text("a\nb\n")
    flags = ["--hostfile=hosts", "--gpus-per-node=4", "--workers=1,2,8", "--time=30"]
    assert preview(*flags).stdout.splitlines()[-1].startswith("At most 4 GPU-hours")
    shorter = preview(*flags, "--timeout=300")
    assert shorter.stdout.splitlines()[-1].startswith("At most 2 GPU-hours")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (["--gpus=8", "-N 2"], ["--gpus=1", "--nodes=1", "--ntasks-per-node=1"]),
        (
            ["--gpus-per-task=1", "--ntasks-per-node=4"],
            ["--gpus-per-task=1", "--nodes=1", "--ntasks-per-node=1"],
        ),
    ],
)
def test_a_template_for_a_larger_job_is_cut_down_to_one_worker(template, expected):
    done = preview("--launcher=slurm", "--workers=1", template=template)
    assert requests(done, "gpu", "node", "-N") == expected


def test_sharing_nodes_replaces_a_templates_exclusive():
    done = preview(*SLURM, "--workers=1", "--no-exclusive", template=["--exclusive"])
    assert requests(done, "exclusive") == []


@given(st.integers(0, 30), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59))
def test_every_spelling_of_a_time_limit_is_read(days, hours, minutes, seconds):
    read = directives.time_limit_s
    assert read(f"{seconds}") == 60 * seconds
    assert read(f"{minutes}:{seconds}") == 60 * minutes + seconds
    assert read(f"{hours}:{minutes}:{seconds}") == 3600 * hours + 60 * minutes + seconds
    assert read(f"{days}-{hours}:{seconds}") == 86400 * days + 3600 * hours + 60 * seconds


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1))
def test_an_option_is_read_back_as_it_was_written(value):
    options = [f"--comment={value}", "--exclusive"]
    assert directives.options_in(directives.as_lines(options)) == options


@pytest.mark.parametrize(
    ("reasons", "is_stuck"),
    [
        (
            "QOSMinGRES QOSMinCpuNotSatisfied QOSMaxGRESPerNode AssocMaxCpuPerNode InvalidQOS "
            "InvalidAccount QOSNotAllowed AccountNotAllowed QOSMaxWallDurationPerJobLimit "
            "AssocGrpBillingMinutes QOSGrpCPUMinutesLimit MaxMemPerLimit JobHeldAdmin "
            "DependencyNeverSatisfied PartitionTimeLimit",
            True,
        ),
        (
            "Priority Resources Dependency QOSMaxJobsPerUserLimit AssocGrpCPURunMinutesLimit "
            "AssocGrpGRES QOSMaxNodePerUserLimit BeginTime Reservation PartitionDown",
            False,
        ),
    ],
)
def test_a_job_that_will_never_start_is_told_from_one_that_waits(reasons, is_stuck):
    for reason in reasons.split():
        assert slurm.QueuedJob("1", "x", "PENDING", 0, reason).is_stuck == is_stuck, reason


def test_only_a_limit_on_the_number_of_jobs_is_waited_out():
    general = (
        "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
    )
    assert slurm.may_be_submit_limit(f"sbatch: error: AssocMaxSubmitJobLimit {general}")
    assert slurm.may_be_submit_limit(general)
    assert not slurm.may_be_submit_limit(f"sbatch: error: QOSMinGRES {general}")
    assert not slurm.may_be_submit_limit("Invalid partition name specified")


def test_arguments_get_the_nodes_and_the_meeting_point():
    arguments = ["{nodes}", "{workers_per_node}", "it's tcp://{master_addr}:{master_port}"]
    lines = preview(*SLURM, "--workers=8", arguments=arguments).stdout.splitlines()
    (line,) = [line for line in lines if line.startswith("  -- ")]
    variables = {"MASTER_ADDR": "a b", "MASTER_PORT": "1"}
    said = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], env=variables, text=True)
    assert said.splitlines()[2:] == ["2", "4", "it's tcp://a b:1"]
    refused = preview("--launcher=slurm", "--workers=8", arguments=["{nodes}"])
    assert (refused.exit_code, "workers per node" in refused.stderr) == (2, True)


@pytest.mark.parametrize("text", ["a\na\nb\r\nb\n", "a slots=2\n# c\n\nb  slots=2", "a:2\nb:2\n"])
def test_a_host_file_is_read_in_each_spelling(text):
    Path("hosts").write_text(text)
    found = read_host_file(Path("hosts"))
    assert (found.hosts, found.slots) == (("a", "b"), 2)


def test_under_pbs_each_job_gets_the_first_hosts_that_hold_it(monkeypatch):
    Path("nodes").write_text("a\nb\nc\n")
    monkeypatch.setenv("PBS_NODEFILE", "nodes")
    Path("mpiexec").write_text("#!/bin/sh\necho mpiexec version 1.3.4\n")
    Path("mpiexec").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    lines = preview("--workers=6", "--workers-per-node=4").stdout.splitlines()
    command = shlex.split(lines[1])
    assert (command[:4], command[5:7]) == (["mpiexec", "-n", "6", "--hostfile"], ["--ppn", "3"])
    assert lines[lines.index(f"# {command[4]}") + 1 :][:3] == ["a", "b", ""]
    refused = preview("--workers=6")
    assert (refused.exit_code, "Set --workers-per-node" in refused.stderr) == (2, True)


def test_an_allocation_is_used_only_if_it_holds_the_study(monkeypatch):
    for name, value in {"JOB_ID": 7, "JOB_NUM_NODES": 2, "GPUS_ON_NODE": 4}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    inside = preview("--workers=8").stdout
    assert "--nodes=2 --ntasks-per-node=4" in inside
    assert "#SBATCH" not in inside
    assert "#SBATCH" in preview("--workers=16").stdout
    assert "#SBATCH" in preview("--workers=8", "--no-one-allocation").stdout


def enter_allocation(monkeypatch, per_node="N/A", **variables):
    """Stand in for `salloc --nodes=2`. squeue gives `per_node` as the job's TRES per node."""
    Path("squeue").write_text(f"#!/bin/sh\necho '{per_node}   '\n")
    Path("squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    for name, value in {"JOB_ID": "7", "JOB_NUM_NODES": "2", **variables}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)


@pytest.mark.parametrize(
    ("stated", "nodes"),
    [
        ({"per_node": "gpu:4"}, 1),
        ({"per_node": "gres:gpu:4", "NTASKS_PER_NODE": "1"}, 1),
        ({"per_node": "gres/nvme:100,gres/gpu:a100:4"}, 1),
        ({"GPUS_PER_NODE": "a100:4"}, 1),
        ({"GPUS": "a100:8"}, 1),
        ({"GPUS_PER_TASK": "1", "NTASKS": "8"}, 1),
        ({"NTASKS_PER_NODE": "4"}, 1),
        ({"per_node": "gres/nvme:100"}, 2),
    ],
)
def test_a_node_is_filled_first_however_salloc_was_asked_for_gpus(stated, nodes, monkeypatch):
    enter_allocation(monkeypatch, **stated)
    assert f"--nodes={nodes} --ntasks-per-node={4 // nodes}" in preview("--workers=4").stdout


def step_options(done, **variables):
    """Run each step's script with an srun that prints its options."""
    Path("srun").write_text('#!/bin/sh\necho "$@"\n')
    Path("srun").chmod(0o755)
    scripts = [part.partition("\n# /")[0] for part in done.stdout.split("/job.sh\n#!")[1:]]
    env = {"PATH": str(Path.cwd()), **{f"SLURM_{name}": one for name, one in variables.items()}}
    return [
        subprocess.check_output(["/bin/bash", "-c", f"#!{script}"], env=env, text=True).split()
        for script in scripts
    ]


@pytest.mark.parametrize(
    ("flags", "template", "cpus"),
    [
        ([], ["--gres=gpu:4", "--cpus-per-gpu=6"], 6),
        ([], ["--gpus-per-task=2", "--ntasks-per-node=2", "--cpus-per-gpu=6"], 12),
        (["--gpus-per-node=4", "--sbatch-option=--cpus-per-gpu=5"], ["-c 2"], 5),
        (["--gpus-per-node=4"], ["-c 3"], 3),
    ],
)
def test_the_stated_cpus_reach_every_step_of_one_allocation(flags, template, cpus):
    flags = ["--launcher=slurm", "--one-allocation", "--workers=1,8", *flags]
    steps = step_options(preview(*flags, template=template))
    assert [f"--cpus-per-task={cpus}" in options for options in steps] == [True, True]


def test_a_step_asks_for_its_nodes_share_of_the_gpus_of_a_whole_job():
    done = preview(*SLURM, "--one-allocation", "--workers=1,8", template=["--gpus=a100:8"])
    held = {"JOB_NUM_NODES": "2", "JOB_CPUS_PER_NODE": "8"}
    small, large = step_options(done, GPUS="a100:8", **held)
    assert "--gpus=4" in small
    assert "--gpus=8" in large
    assert not any(word.startswith("--gpus") for word in step_options(done, **held)[0])


@pytest.mark.parametrize(
    ("mount", "locks", "shared"),
    [
        ("lustre rw,flock", True, True),
        ("lustre rw,localflock", False, True),
        ("xfs rw", True, False),
    ],
)
def test_doctor_judges_locks_and_sharing_by_the_mount(mount, locks, shared, monkeypatch):
    folder = Path("my scratch").resolve()
    folder.mkdir()
    point = str(folder).replace(" ", r"\040")
    Path("mounts").write_text(f"root / ext4 rw 0 0\nserver:/x {point} {mount} 0 0\n")
    monkeypatch.setattr(file_systems, "MOUNTS", Path("mounts"))
    monkeypatch.setenv("PBS_NODEFILE", "nodes")
    checks = file_systems.check_locks(folder / "new"), file_systems.check_sharing(folder / "spool")
    assert [check.ok for check in checks] == [locks, shared]
    assert all(check.ok or check.remedy for check in checks)


def test_a_host_file_without_hosts_is_refused():
    Path("hosts").write_text("# none\n")
    done = preview("--workers=2", "--hostfile=hosts")
    assert (done.exit_code, "lists no host" in done.stderr) == (2, True)


def test_a_stale_pbs_nodefile_is_named(monkeypatch):
    monkeypatch.setenv("PBS_NODEFILE", "gone")
    assert "PBS_NODEFILE" in preview("--workers=2").stderr
    assert preview("--workers=2", "--launcher=torchrun").exit_code == 0


def test_a_dry_run_outside_pbs_says_that_the_hosts_are_missing():
    assert "No hosts are known" in preview("--workers=2", "--launcher=mpiexec").stderr


def test_a_port_cannot_be_calculated_with():
    done = preview("--workers=2", arguments=["{master_port+1}"])
    assert (done.exit_code, "Use {master_port} by itself" in done.stderr) == (2, True)
