import pytest

from scalability_profiling import launcher
from scalability_profiling.errors import InputError


def variables(text):
    return dict(pair.split("=") for pair in text.split())


def prefixed(prefix):
    return f"{prefix}RANK=5 {prefix}LOCAL_RANK=1 {prefix}SIZE=8 {prefix}LOCAL_SIZE=4"


SRUN = "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=8"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", (0, 0, 1)),
        ("RANK=5 LOCAL_RANK=1 WORLD_SIZE=8", (5, 1, 8)),
        (prefixed("HOROVOD_"), (5, 1, 8)),
        (prefixed("OMPI_COMM_WORLD_"), (5, 1, 8)),
        (prefixed("MV2_COMM_WORLD_"), (5, 1, 8)),
        (prefixed("JSM_NAMESPACE_"), (5, 1, 8)),
        ("FLUX_TASK_RANK=5 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_SIZE=8", (5, 1, 8)),
        ("PALS_RANKID=5 PALS_LOCAL_RANKID=1 PMI_RANK=5 PMI_SIZE=8", (5, 1, 8)),
        ("PMI_RANK=5 MPI_LOCALRANKID=1 PMI_SIZE=8", (5, 1, 8)),
        (SRUN, (5, 1, 8)),
        (f"{SRUN} PALS_RANKID=5", (5, 1, 8)),
        (f"{SRUN} PALS_RANKID=5 PMI_RANK=5 PMI_SIZE=8", (5, 1, 8)),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", (5, 1, 8)),
        ("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8", (0, 0, 1)),
        (f"{SRUN} RANK=22 LOCAL_RANK=2 WORLD_SIZE=32", (22, 2, 32)),
        (f"{SRUN} RANK=22 WORLD_SIZE=32", (22, 0, 32)),
        ("RANK=3", (0, 0, 1)),
    ],
)
def test_all_values_come_from_the_innermost_launcher(monkeypatch, environment, expected):
    for name, value in variables(environment).items():
        monkeypatch.setenv(name, value)
    assert (
        launcher.get_world_rank_from_launcher(),
        launcher.get_local_rank_from_launcher(),
        launcher.get_world_size_from_launcher(),
    ) == expected


@pytest.mark.parametrize(("node", "tasks"), [(0, 2), (2, 2), (3, 1), (4, None)])
def test_slurm_local_size_is_the_nodes_own(node, tasks):
    text = f"{SRUN} SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_NODEID={node}"
    assert launcher.placement_from(variables(text)).local_size == tasks


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("", "torchrun"),
        (prefixed("OMPI_COMM_WORLD_"), "openmpi"),
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8", "slurm"),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", "torchrun"),
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 TORCHELASTIC_RUN_ID=a", "torchrun"),
    ],
)
def test_copied_variables_name_the_launcher_that_they_came_from(text, name):
    assert launcher.placement_from(variables(f"RANK=5 WORLD_SIZE=8 {text}")).launcher == name


@pytest.mark.parametrize("text", ["RANK=x WORLD_SIZE=2", "RANK=2 WORLD_SIZE=2"])
def test_a_bad_variable_is_named(text):
    with pytest.raises(InputError, match="RANK="):
        launcher.placement_from(variables(text))


def test_an_unknown_world_size_is_not_guessed(monkeypatch):
    monkeypatch.setenv("PALS_RANKID", "3")
    assert launcher.get_world_rank_from_launcher() == 3
    with pytest.raises(InputError, match="WORLD_SIZE"):
        launcher.get_world_size_from_launcher()


def test_a_process_group_outranks_the_variables(monkeypatch):
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    dist.init_process_group("fake", rank=7, world_size=512, store=FakeStore())
    try:
        assert launcher.get_world_rank_from_launcher() == 7
        assert launcher.get_world_size_from_launcher() == 512
    finally:
        dist.destroy_process_group()
