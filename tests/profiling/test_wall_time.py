"""Where a recorded job's wall time goes, on a fake clock."""

from dataclasses import asdict
from pathlib import Path

import pytest
from pytest import approx

from scalability_profiling.recording import lifetime
from scalability_profiling.shared.job.accounting import purpose_of
from scalability_profiling.shared.job.wall import WallTime
from scalability_report.sources.spool import read_spool
from tests.support.recording import SPOOL, as_rank


def walls(spool=SPOOL):
    return [run.wall for run in read_spool(spool, None, None).runs]


def test_the_parts_add_up_from_the_processs_start_to_its_end(clock):
    clock.sleep(20)
    with as_rank() as recorder:
        with recorder.section("eval"):  # Before the first step, it is part of start-up.
            clock.sleep(5)
        for epoch in recorder.epochs(3):
            for step in recorder.steps(range(10)):
                clock.sleep(31 if (epoch, step) == (0, 0) else 1)
            with recorder.section("eval"):
                clock.sleep(4)
                with recorder.section("save"):
                    clock.sleep(2)
            with recorder.section("plots"):
                clock.sleep(1)
    clock.sleep(7)
    lifetime.current.end()
    (wall,) = walls()
    assert asdict(wall) == approx(asdict(WallTime(25, 30, 30, 12, 6, 0, 10)))


def test_a_job_that_times_only_its_epochs_has_them_as_training(clock):
    with as_rank() as recorder:
        for epoch in recorder.epochs(4):
            clock.sleep(10 if epoch else 16)
    assert walls() == [WallTime(0, 6, 40, None, None, 0, 0)]


def test_a_hang_is_not_training(clock):
    with pytest.raises(TimeoutError), as_rank() as recorder:
        for step in recorder.steps(range(20)):
            clock.sleep(1)
            if step == 9:
                clock.sleep(600)
                raise TimeoutError
    (wall,) = walls()
    assert (wall.training, wall.other) == (10, 600)


def test_waiting_for_a_peers_checkpoint_is_a_checkpoint(clock):
    for rank in range(2):
        clock.start_process()
        with as_rank(rank, 2) as recorder:
            for step in recorder.steps(range(20)):
                if step == 10 and rank == 1:
                    with recorder.section("checkpoint"):
                        clock.sleep(9)
                clock.sleep(10 if step == 10 and rank == 0 else 1)
    (wall,) = walls()
    assert (wall.training, wall.checkpoint, wall.other) == (20, 9, 0)


def test_the_trials_of_a_sweep_share_no_time(clock):
    clock.sleep(20)
    for steps in (10, 30):
        with as_rank() as recorder:
            for _ in recorder.steps(range(steps)):
                clock.sleep(1)
    clock.sleep(3)
    lifetime.current.end()
    assert {(wall.startup, wall.total_s) for wall in walls()} == {(20, 30), (None, 33)}


def test_an_older_spool_gives_none_for_what_it_lacks():
    (wall,) = walls(Path(__file__).parents[1] / "faults/formats/1/spool")
    assert (wall.startup, wall.lost, wall.other) == (None, None, None)
    assert wall.training > 0
    assert wall.validation > 0


@pytest.mark.parametrize(
    ("purpose", "names"),
    [
        ("validation", ["val", "Eval", "run_validation", "evaluate model", "test"]),
        ("checkpoint", ["save", "saveModel", "ckpt", "Checkpointing", "save best checkpoint"]),
        (None, ["save images", "load checkpoint", "interval", "values", "latest"]),
    ],
)
def test_sections_are_known_by_their_usual_names(purpose, names):
    assert [purpose_of(name) for name in names] == [purpose] * len(names)
