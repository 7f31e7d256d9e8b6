"""Job output becomes runs. The logs are synthetic, except those of the reference data."""

import gzip
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from scalability_profiling.errors import InputError
from scalability_report import Study, files
from scalability_report.sources.logs import steps
from scalability_report.sources.metrics import MetricKeys
from scalability_report.sources.options import ReadOptions
from scalability_report.sources.paths import read_paths
from tests.support.training_logs import megatron, megatron_step, nemo, torchtitan


def read(text, **options):
    Path("job.out").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_paths([Path("job.out")], None, ReadOptions(**options), MetricKeys())


def only_run(text, **options):
    (run,) = read(text, **options).runs
    return run


def test_megatron_gives_its_layout_speed_flops_energy_start_up_and_loss():
    run = only_run(megatron())
    assert (run.world_size, str(run.facts.layout)) == (8, "DP 4 × TP 2, micro-batch 2")
    assert (run.facts.global_batch_size, run.facts.layout.accumulation) == (64, 8)
    assert (run.settled.time_s, run.settled.energy_wh) == approx((0.5, 8 * 180 / 3600))
    assert (run.training.tokens_per_step, run.training.precision) == (64 * 2048, "bf16")
    assert run.training.flops_per_s == 8 * 150e12
    assert (run.wall.startup, run.wall.warmup, run.wall.training) == approx((42.5, 10, 50))
    last = run.quality.scores["loss"][-1]
    assert (last.value, last.time_s, last.samples) == approx((1, 60, 6400))


def test_torchtitans_rate_is_one_gpus_and_its_validation_is_no_step():
    run = only_run(torchtitan())
    assert (run.world_size, str(run.facts.layout)) == (8, "DP 4 × TP 2, ZeRO-3, micro-batch 2")
    assert run.settled.time_s == approx(8 * 8192 / (8 * 5000))
    assert (run.training.parameters, run.training.stated_mfu) == (8_030_261_248, approx(0.3))
    assert (run.memory.peak_bytes, run.memory.capacity_bytes) == (60.5 * 2**30, 79.1 * 2**30)
    assert [score.value for score in run.quality.scores["val_loss"]] == [7.5]
    assert only_run(torchtitan(gpu="Tesla T4")).training.stated_mfu is None


def test_nemo_counts_its_steps_from_zero():
    run = only_run(nemo())
    assert (run.strategy, run.world_size, run.facts.layout.tp) == ("nemo", 16, 4)
    assert (run.settled.time_s, run.warmup_steps, run.facts.global_batch_size) == (1.25, 1, 128)


def test_a_batchs_ramp_up_and_the_interval_after_a_validation_are_left_out():
    ramp = "".join(megatron_step(step, 300, batch=32) + "\n" for step in range(1, 40))
    full = [megatron_step(step, 900 if step == 51 else 500) for step in range(40, 60)]
    full.insert(11, " validation loss at iteration 50 | lm loss value: 2.5E+00 | lm loss PPL: 1 |")
    run = only_run(megatron(steps=()) + ramp + "\n".join(full) + "\n")
    assert (run.settled.time_s, run.facts.global_batch_size) == (approx(0.5), 64)


@pytest.mark.parametrize(
    ("tail", "outcome"),
    [
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025 DUE TO TIME LIMIT ***", "KILLED"),
        ("*** JOB 7 ON n1 CANCELLED AT 2025 ***\nTraceback (most recent call last):", "KILLED"),
        ("Traceback (most recent call last):\n*** STEP 7.0 ON n1 CANCELLED AT 2025 ***", "FAILED"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "out_of_memory"),
        ("Traceback (most recent call last):\n" + megatron_step(60, 500), "FINISHED"),
    ],
)
def test_how_a_job_ended_is_what_follows_its_last_step(tail, outcome):
    records = read(megatron(steps=range(10, 51, 10)) + tail + "\n")
    assert [r.status for r in records.runs] + [e.kind for e in records.excluded] == [outcome]
    if outcome == "KILLED":
        assert Study.from_files("job.out").summary().step_time_s.tolist() == [approx(0.5)]


def test_jobs_in_one_file_stay_apart_even_if_one_never_trained():
    crashed = megatron(32, steps=()) + "RuntimeError: CUDA out of memory.\n"
    records = read(megatron(8, 500) + crashed + megatron(16, 260) + torchtitan() + nemo(4))
    assert [(run.world_size, run.strategy) for run in records.runs] == [
        (8, "megatron"),
        (16, "megatron"),
        (8, "torchtitan"),
        (4, "nemo"),
    ]
    assert [run.settled.time_s for run in records.runs[:2]] == approx([0.5, 0.26])
    assert [(one.world_size, one.kind) for one in records.excluded] == [(32, "out_of_memory")]


SAVED = {
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "packed": lambda text: gzip.compress(text.encode()),
    "labelled": lambda text: "".join(f"12: [default0]:{x}" for x in text.splitlines(True)).encode(),
    "twice": lambda text: "".join(line * 2 for line in text.splitlines(True)).encode(),
}


@pytest.mark.parametrize("save", SAVED)
@pytest.mark.parametrize("write", [megatron, torchtitan, nemo])
def test_a_log_reads_the_same_however_it_was_saved(write, save):
    assert only_run(SAVED[save](write())) == only_run(write())


@given(st.integers(0, len(megatron())), st.integers(1, 3000))
def test_a_log_cut_anywhere_gives_the_right_speed_or_none(end, block_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "BLOCK_BYTES", block_bytes)
        patch.setattr(files, "HEAD_BYTES", block_bytes)
        try:
            runs = read(megatron()[:end]).runs
        except InputError:
            runs = ()
    assert [(run.world_size, run.settled.time_s) for run in runs] in ([], [(8, approx(0.5))])
    assert runs or end < len(megatron(steps=(10, 20)))


@given(st.lists(st.tuples(st.integers(0, 4000), st.binary(max_size=12)), max_size=6), st.data())
def test_a_damaged_log_never_crashes_the_reader(damage, data):
    text = bytearray(data.draw(st.sampled_from([megatron, torchtitan, nemo]))().encode())
    for at, junk in damage:
        text[at : at + 4] = junk
    try:
        records = read(bytes(text))
    except InputError as error:
        assert "job.out" in str(error)
    else:
        assert all(run.settled.time_s > 0 for run in records.runs)


def test_a_very_long_log_keeps_few_rows_and_its_mean(monkeypatch):
    monkeypatch.setattr(steps, "_MAX_ROWS", 200)
    monkeypatch.setattr(steps, "_SPARED_ROWS", 20)
    monkeypatch.setattr(files, "BLOCK_BYTES", 2**16)
    lines = (megatron_step(step, 450 + step % 2 * 100) + "\n" for step in range(1, 5001))
    run = only_run(megatron(steps=()) + "".join(lines))
    assert (run.settled.time_s, run.wall.training) == approx((0.5, 2500), rel=0.01)
    assert len(run.quality.scores["loss"]) < 500


def test_a_missing_size_is_asked_for_and_a_stated_one_is_not_overruled():
    bare = "".join(megatron_step(step, 500) + "\n" for step in range(1, 9))
    assert "--set gpus=N" in read(bare).excluded[0].reason
    assert only_run(bare, settings={"nodes": "2", "GPUs per node": "4"}).world_size == 8
    run = only_run(megatron(), settings={"gpus": "4"})
    assert (run.world_size, "in place of 4" in run.warnings[0]) == (8, True)
    with pytest.raises(InputError, match="Did you mean “gpus”"):
        read(bare, settings={"gpsu": "4"})


def test_a_cancelled_trainer_is_timed_by_its_own_progress_bar():
    header = (
        "***** Running training *****\n  Instantaneous batch size per device = 4\n  Total train "
        "batch size (w. parallel, distributed & accumulation) = 1,024\n  Gradient Accumulation "
        "steps = 8\n  Total optimization steps = 1,000\n"
    )
    bars = [
        f"  1%|  | {n}/1000 [{n // 2 + 3:02}:{n % 2 * 30:02}<8:20:00, 30.0s/it]" for n in range(9)
    ]
    bars.append(" 50%|  | 20/40 [00:02<00:02, 10.00it/s]\n{'loss': 2.5, 'epoch': 0.01}\n")
    run = only_run(header + "\r".join(bars) + "*** JOB 7 ON n1 CANCELLED AT 2025 ***\n")
    assert (run.world_size, run.basis, run.settled.time_s, run.status) == (32, "step", 30, "KILLED")


@pytest.mark.parametrize(
    ("line", "basis", "time_s"),
    [
        ("[INFO] 0/{}0, SamplesPerSec=1250.0", "sample", 1 / 1250),
        ("steps: {}0 loss: 5.6950 iter time (s): 0.239 samples/sec: 500.000", "sample", 1 / 500),
        ("steps: {}0 loss: 5.6950 iter time (s): 120.500 samples/sec: 0.033", "step", 120.5),
        ("step: {}  loss:  7.5  memory:  0.39GiB(0.13%)  tps:   250  tflops:  0.02", "token", 1e-3),
        ("  train_runtime     = 3:10:51.0{}\n  train_samples_per_second =    1.25", "sample", 0.8),
        (
            '{{"log_history":[{{"train_runtime":{}.5,"train_samples_per_second":4.0}}]}}',
            "sample",
            0.25,
        ),
    ],
)
def test_other_spellings_of_a_speed_are_read(line, basis, time_s):
    launcher = "[INFO] [launch.py:104:main] dist_world_size=4\n"
    run = only_run(launcher + "".join(line.format(n) + "\n" for n in range(1, 6)))
    assert (run.world_size, run.basis, run.settled.time_s) == (4, basis, approx(time_s))


def test_logs_that_name_no_model_still_show_that_theirs_differ():
    for size, tflops in ((2, 7.0), (8, 330.0)):
        line = (
            "step: {}  loss:  7.5  memory:  0.39GiB(0.13%)  tps: 6,000  tflops: {:.2f}  mfu: N/A\n"
        )
        Path(f"{size}gpu.log").write_text("".join(line.format(n, tflops) for n in range(1, 6)))
    warnings = Study.from_files(".", name_pattern="{gpus}gpu").warnings
    assert any("trained different models" in warning for warning in warnings)


def test_bigsciences_growing_models_are_no_curve(shared_data):
    folder = shared_data / "training-logs" / "bigscience"
    points = Study.from_files(folder / "gpt2-meg").summary().sort_values("world_size")
    assert (
        points.world_size.tolist() == points.baseline_world_size.tolist() == [16, 32, 64, 128, 256]
    )
    assert points.step_time_s.tolist() == approx([1.3822, 1.6172, 2.739, 4.2125, 6.7037], rel=0.005)
    assert (points.tp.tolist(), points.pp.tolist()) == ([4] * 5, [4, 8, 16, 32, 64])
    # 12·L·h², and the embeddings of 50,688 tokens and 1,024 positions.
    assert points.parameters.iloc[0] == approx(12 * 40 * 6144**2 + 51_712 * 6144, rel=0.002)

    points = Study.from_files(folder / "gpt2-hf-ds").summary().sort_values("world_size")
    assert points.samples_per_s.tolist() == approx([1.088, 1.116, 1.147])
    assert points.world_size.tolist() == points.baseline_world_size.tolist() == [16, 32, 64]

    (point,) = Study.from_files(folder / "gpt2-meg-ds-zero").summary().itertuples()
    assert (point.dp, point.tp, point.zero, point.global_batch_size) == (16, 4, 3, 768)


def test_mlperfs_logs_give_the_published_throughput(shared_data):
    folder = shared_data / "training-logs" / "mlperf"
    points = Study.from_files(folder / "llama2_70b_lora", settings={"gpus_per_node": 8}).summary()
    assert points.world_size.tolist() == [8, 16, 32, 64, 128]
    assert points.efficiency.tolist() == approx([1, 1, 0.87, 0.77, 0.78], abs=0.006)
    # RetinaNet logs no step time, and its "throughput" only grows.
    minutes = Study.from_files(folder / "retinanet").summary().run_time_s / 60
    assert minutes.tolist() == approx([55.64, 38.45, 27.69, 17.64, 10.11], rel=0.004)
