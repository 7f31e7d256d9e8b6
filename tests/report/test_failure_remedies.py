"""Output that is easily misread: false ends, harmless tracebacks, and faults around the script."""

import pytest

from scalability_report import diagnose

STEP = "step 4/500 loss 3.0\n"
NCCL_FAILED = (
    "torch.distributed.DistBackendError: NCCL error in: ../torch/csrc/distributed/c10d/Utils.hpp:1,"
    " unhandled system error (run with NCCL_DEBUG=INFO for details), NCCL version 2.21.5\n"
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device "
    "error.\nLast error:\n"
)
XID = "Jan  2 10:00:01 n7 kernel: NVRM: Xid (PCI:0000:1a:00): {}, pid=5, name=python\n"


@pytest.fixture
def read(tmp_path):
    def diagnosed(text):
        (tmp_path / "job.out").write_text(text)
        return diagnose(tmp_path / "job.out").to_dict()

    return diagnosed


def raised(error, prefix="", function="<module>"):
    text = f'Traceback (most recent call last):\n  File "/srv/a.py", line 4, in {function}\n{error}'
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


@pytest.mark.parametrize("prefix", ["", "[rank1]: "])
@pytest.mark.parametrize("echo", ["Training finished at noon", "Job completed successfully"])
def test_a_job_scripts_closing_echo_does_not_hide_an_uncaught_exception(read, prefix, echo):
    found = read(f"{STEP}{raised('ValueError: bad batch', prefix)}{echo}\n")
    assert not found["ended_well"]
    assert found["failure"]["message"] == "ValueError: bad batch"


@pytest.mark.parametrize(
    "line",
    [
        "warmup step 10/10",
        "Validation step 50/50",
        "Epoch 10/10",
        "waiting until training is done",
        "Training finished with exit code 1",
        ':::MLLOG {"key": "run_stop", "metadata": {"status": "aborted"}}',
    ],
)
def test_these_lines_do_not_show_a_good_end(read, line):
    assert not read(f"{STEP}{line}\n")["ended_well"]


@pytest.mark.parametrize(
    "text",
    [
        "Epoch 10/10 loss 0.2 val_loss 0.3\n",
        "[after training is done] datetime: 2026-01-01\n",
        "  train_runtime            = 0:01:02.03\n",
        ':::MLLOG {"key": "run_stop", "metadata": {"status": "success"}}\n',
        raised("OSError: no upload", function="upload") + "Training finished\n",
        raised("ImportError: no apex") + "{'train_runtime': 3.0}\n",
        "Training finished\n" + raised("OSError: [Errno 16] busy", function="_run_finalizers"),
        "Training finished\n" + raised("RuntimeError: no", "[rank0]:W0102 10:00:00.0 1 f.py:1] "),
        "job.sh: line 3: module: command not found\nTraining finished\n",
    ],
)
def test_these_jobs_ended_well(read, text):
    assert read(STEP + text)["verdict"] == "The job ended well."


def test_a_job_whose_last_loss_is_nan_has_something_to_repair(read):
    found = read("step 500/500 loss nan\n")
    assert "not a finite number" in found["verdict"]
    assert "learning rate" in found["next_steps"][0]


def test_a_limit_after_the_end_of_training_is_not_met_by_resuming(read):
    found = read("Training finished\n*** JOB 7 ON n1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***\n")
    assert found["failure"]["kind"] == "time_limit"
    assert found["next_steps"][0].startswith("Training had ended")


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (NCCL_FAILED + "Error while creating shared memory segment /dev/shm/nccl-x", "--shm-size"),
        (NCCL_FAILED + "Duplicate GPU detected : rank 1 and rank 0 both on one", "set_device"),
        ("RuntimeError: CUDA error: all devices are busy or unavailable", "set_device"),
        ("RuntimeError: CUDA error: no kernel image is available for execution", "collect_env"),
        ("OSError: [Errno 122] Disk quota exceeded", "df -h"),
        ("RuntimeError: The server socket has failed: address already in use", "MASTER_PORT"),
        ("ConnectionError: HTTPSConnectionPool(host='x'): Network is unreachable", "offline"),
    ],
)
def test_a_fault_of_the_setup_gets_its_own_remedy_and_blames_no_peer(read, error, remedy):
    found = read(raised(error, "[rank1]: "))
    assert (found["failure"]["kind"], found["failure"]["ranks"]) == ("exception", [1])
    assert error.splitlines()[-1] in found["failure"]["message"]
    [step] = found["next_steps"]
    assert remedy in step


def test_a_loaders_bus_error_points_to_shared_memory(read):
    found = read(raised("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error."))
    assert "/dev/shm" in found["next_steps"][0]


@pytest.mark.parametrize(
    "line",
    [
        "job.sh: line 9: torchrun: command not found",
        "/v/bin/python3: can't open file '/srv/a.py': [Errno 2] No such file or directory",
        "a.py: error: unrecognized arguments: --local-rank=0",
    ],
)
def test_a_command_that_was_refused_is_the_cause(read, line):
    found = read(f"{line}\nJob finished successfully\n")
    assert found["verdict"] == "Failed: the job could not start."
    assert found["failure"]["message"] == line


@pytest.mark.parametrize(
    "error",
    [
        "DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined.",
        "DistNetworkError: The client socket has timed out after 60s while trying to connect",
    ],
)
def test_ranks_that_came_to_a_rendezvous_are_not_blamed_for_it(read, error):
    found = read(raised(error, "n2: [rank1]: "))
    assert (found["failure"]["ranks"], found["failure"]["hosts"], found["hang"]) == ([], [], None)
    assert "--nnodes" in found["next_steps"][0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            raised(
                "subprocess.CalledProcessError: Command '['python', '-u', 'a.py', "
                "'--local_rank=7']' died with <Signals.SIGKILL: 9>."
            ),
            ("killed", [], []),
        ),
        ("srun: error: n1: task 2: Exited with exit code 137\n", ("killed", [2], ["n1"])),
        (
            "MPI_ABORT was invoked on rank 3 in communicator MPI_COMM_WORLD\nwith errorcode 1.\n",
            ("exception", [3], []),
        ),
        ("F driver.cc:3] uncorrectable ECC error encountered\n", ("device_error", [], [])),
        (XID.format(48), ("device_error", [], ["n7"])),
        (
            raised("RuntimeError: CUDA error: uncorrectable ECC error", "node-b: [rank9]: "),
            ("device_error", [9], ["node-b"]),
        ),
    ],
)
def test_rarer_spellings_are_read(read, text, expected):
    failure = read(text)["failure"]
    assert (failure["kind"], failure["ranks"], failure["hosts"]) == expected


@pytest.mark.parametrize(("xid", "is_hardware"), [(48, True), (31, False)])
def test_only_some_xids_point_to_the_hardware(read, xid, is_hardware):
    assert ("hardware" in read(XID.format(xid))["next_steps"][0]) == is_hardware


def test_the_first_of_ranks_that_exited_alike_is_not_singled_out(read):
    found = read("srun: error: n1: tasks 0-3: Exited with exit code 2\n")
    assert found["verdict"].startswith("Failed: ranks 0-3 on n1 exited with status 2")


def test_a_line_wrapped_within_its_telling_words_is_read_whole(read):
    found = read(raised("RuntimeError: CUDA error: uncorrectable", "[rank5]: ") + "ECC error\n")
    assert "hardware" in found["next_steps"][0]
    found = read(raised("torch.OutOfMemoryError: CUDA out of\nmemory. Tried to allocate 2 GiB"))
    assert found["failure"]["message"].endswith("allocate 2 GiB")


@pytest.mark.parametrize(
    ("bar", "ended_well"),
    [("Epoch 2: 100%", True), ("100%", True), (" 10%", False), ("Loading shards: 100%", False)],
)
def test_only_a_last_redraw_of_the_bar_may_follow_a_trainers_end(read, bar, ended_well):
    text = f"`Trainer.fit` stopped: `max_epochs=3` reached.\n{bar}|###| 5/5 [00:01, 8.3it/s]\n"
    assert read(text)["ended_well"] == ended_well


@pytest.mark.parametrize(
    "line", ["[rank: 0] Received SIGTERM: 15", "Detected KeyboardInterrupt, attempting shutdown"]
)
def test_lightning_says_that_it_was_ended_from_outside(read, line):
    assert read(f"{STEP}{line}\n")["verdict"] == "Failed: the job was ended from outside."


def test_a_deepspeed_job_has_ended_only_when_all_its_ranks_have(read):
    text = "".join(f"[INFO] process {pid} spawned with command: ['python']\n" for pid in (11, 12))
    text += f"{STEP}[INFO] Process 11 exits successfully.\n"
    assert not read(text)["ended_well"]
    assert read(text + "[INFO] Process 12 exits successfully.\n")["ended_well"]


def test_a_peers_sigterm_does_not_hide_the_rank_that_was_killed_first(read):
    found = read("[rank: 0] Received SIGTERM: 15\nfailed (exitcode: -9) local_rank: 1 (pid: 12)\n")
    assert found["verdict"] == "Failed: local rank 1 of a node was killed by SIGKILL."
