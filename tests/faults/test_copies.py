"""EMA and checkpoint code copies whatever a model holds. The copies measure nothing."""

import copy
import io
import pickle

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from scalability_profiling import CommsLogger, Recorder, StragglerDetector
from scalability_profiling.integrations import lightning, transformers
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from tests.support import frameworks
from tests.support.processes import run, write_script
from tests.support.recording import SPOOL, only_job, only_summary

pytestmark = [pytest.mark.faults, pytest.mark.filterwarnings("ignore")]


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def cloudpickled(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


COPIES = pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, cloudpickled])


@COPIES
def test_a_recorders_copy_runs_loops_and_records_nothing(clock, duplicate):
    def use(twin):
        with twin.recorder as recorder, recorder.section("ema"):
            assert [list(recorder.steps("ab")) for _ in recorder.epochs(2)] == [["a", "b"]] * 2
        recorder.close()

    model = torch.nn.Linear(1, 1)
    model.recorder = recorder = Recorder("x", profile=False)
    use(duplicate(model))
    with recorder:
        model.loader = recorder.steps(range(4))
        for _ in recorder.epochs(2):
            for _ in model.loader:
                use(twin := duplicate(duplicate(model)))
                assert list(twin.loader) == [0, 1, 2, 3]
                clock.sleep(1)
    use(duplicate(model))
    assert [(period.steps, period.time_s) for period in only_summary().periods] == [(4, 4)] * 2
    assert (only_job().status, list(only_summary().sections)) == ("FINISHED", [])


@COPIES
def test_the_copy_of_a_callback_at_work_records_nothing(clock, duplicate):
    class Copier(Callback):
        def on_train_epoch_end(self, *_):
            twins.append(duplicate(own))
            twins[-1].on_train_end(None, None)

    own, twins = lightning.ScalabilityCallback("x", profile=False), []
    frameworks.lightning(clock, callbacks=[own, Copier()])
    frameworks.lightning(clock, callbacks=twins[:1], enable_checkpointing=False)
    assert [period.steps for period in only_summary().periods] == [6] * 3


@COPIES
def test_the_copy_of_a_callback_that_has_not_begun_records(clock, duplicate):
    own = duplicate(transformers.ScalabilityCallback("x", profile=False))
    frameworks.transformers(clock, callbacks=[own])
    frameworks.transformers(clock, callbacks=[duplicate(own)])
    assert only_job().status == "FINISHED"


@COPIES
def test_a_comms_loggers_copy_captures_nothing(duplicate):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with CommsLogger() as comms:
            dist.all_reduce(torch.ones(1))
            with duplicate(comms) as twin:
                dist.all_reduce(torch.ones(1))
            dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()
    assert (comms.comms_dict["all_reduce"][4][0], twin.comms_dict) == (3, {})


@COPIES
def test_the_detectors_copy_leaves_the_detector_alone(duplicate):
    detector = StragglerDetector()
    detector.configure(1, 0, port=0, enabled=True)
    try:
        twin = duplicate(detector)
        twin.configure(1, 0, port=None, enabled=True)
        with twin, twin(bdata=True), twin.section("ema"):
            pass
        assert not twin.report(log_interval=1)
        twin.close()
        assert detector.elapsed()[:2] == (0, 0)
        with detector:
            pass
        assert detector.port and detector.elapsed()[0] > 0
    finally:
        detector.close()


@pytest.mark.parametrize("kind", [Recorder, lightning.ScalabilityCallback])
def test_a_checkpoint_holds_no_secret(kind):
    made = kind("x", tracking_uri="http://me:hunter2@127.0.0.1:1", params={"token": "a-hunter2"})
    assert b"hunter2" not in pickle.dumps(made)


def test_what_is_handed_to_a_new_process_records_only_if_it_was_unused():
    script = write_script("""
        import multiprocessing
        from scalability_profiling import Recorder

        def train(recorders):
            for recorder in recorders:
                with recorder:
                    list(recorder.epochs(2))

        if __name__ == "__main__":
            with Recorder("used") as used:
                recorders = [used, Recorder("unused")]
                child = multiprocessing.get_context("spawn").Process(target=train, args=[recorders])
                child.start()
                child.join()
            assert child.exitcode == 0
    """)
    run(script, SCALABILITY_PUBLISH=0)
    jobs = [JobReader(folder).read() for folder in find_jobs(SPOOL)]
    epochs = [(job.info.experiment, len(job.ranks[0].tables["epochs"]["number"])) for job in jobs]
    assert sorted(epochs) == [("unused", 2), ("used", 0)]
