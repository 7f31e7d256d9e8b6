"""Synthetic recordings of ranks that meet in every step, whose every second is known."""

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import Job, Rank, concatenate, make_table
from scalability_report.sources.recorded import read_attempt

EPOCHS = 3


def lockstep_job(size, work_s=1.0, fetch_s=0.0, transfer_s=0.01, after_s=0.0, **how):
    """A step is a fetch, work and an all-reduce. 40 steps are shared out among the ranks.

    `work_s` and `fetch_s` are spread over ranks × steps, and `after_s`, which follows an epoch's
    steps, over ranks. `hidden_s` of each transfer lies under computation.
    """
    steps, transfer_s = how.get("steps", 40 // size), transfer_s * (size > 1)
    work_s, fetch_s = (np.broadcast_to(v, (size, steps)) for v in (work_s, fetch_s))
    hidden_s, now = how.get("hidden_s", 0.0), np.zeros(size)
    rows = [{"steps": [], "epochs": [], "collectives": []} for _ in range(size)]
    for epoch in range(EPOCHS):
        began = now
        for step in range(steps):
            issued = now + fetch_s[:, step] + work_s[:, step] - hidden_s
            end = issued.max() + transfer_s
            for r, own in enumerate(rows):
                start, fetch, at, ended = (
                    round(s * 1e9) for s in (now[r], fetch_s[r, step], issued[r], end)
                )
                own["steps"].append((epoch, start, ended - start, fetch, fetch, int(step == 0)))
                duration = ended - at if how.get("timed", True) else np.nan
                own["collectives"].append(
                    (0, 0, epoch * steps + step + 1, -1, how.get("bytes", 2**24), at, duration)
                )
            now = np.full(size, end)
        now = now + after_s
        for r, own in enumerate(rows):
            own["epochs"].append(
                (epoch, epoch, round(began[r] * 1e9), round(now[r] * 1e9), steps, 400 / size, 0)
            )
    usual = np.median(work_s + fetch_s, axis=1)
    ranks = {}
    for r, own in enumerate(rows):
        own["gpu_samples"] = (
            [
                (f"GPU-{r}", round(s * 1e9), np.nan, 300, 99, 70, *how["gpus"][r])
                for s in np.arange(0, now[r] + 2)
            ]
            if "gpus" in how
            else []
        )
        own["cpu_times"] = [
            (s * 10**9, round(s * how.get("cpu", 0.1) * 1e9)) for s in range(int(now[r]) + 2)
        ]
        tables = {name: concatenate(name, []) for name in schema.TABLES}
        for name in filter(own.get, own):
            tables[name] = make_table(
                name, dict(zip(schema.TABLES[name], zip(*own[name], strict=True), strict=True))
            )
        calls = len(own["collectives"])
        parts_s = {
            "compute_only": np.median(work_s[r]) * 0.9 - hidden_s,
            "overlap": hidden_s,
            "exposed_comm": usual.max() - usual[r] + transfer_s - hidden_s,
            "exposed_memory": 0,
            "idle": np.median(0.1 * work_s[r] + fetch_s[r]),
        }
        profile = {
            "first_step": 0,
            "steps": 1,
            **{f"{k}_ns": float(s * 1e9) for k, s in parts_s.items()},
        }
        info = {
            "rank": r,
            "world_size": size,
            "status": "FINISHED",
            "strategy": "ddp",
            "params": {},
            "started_ms": 0,
            "last_record_ns": round(now[r] * 1e9),
            "backend": how.get("backend", "gloo"),
            "host": f"node{r // 2}",
            "launcher": "torchrun",
            "samples_per_epoch": None,
            "threads": 1,
            "cpu_set": how.get("cores", "0,1"),
            "profile": profile if how.get("profile", True) else None,
            "groups": [{"name": "0", "members": f"0:{size}:1", "size": size, "description": ""}],
            "collective_totals": [
                [0, 0, (size_bytes := how.get("bytes", 2**24)), calls, calls * size_bytes, 0, 0]
            ],
        }
        ranks[r] = Rank(info, tables)
    return Job(ranks)


def as_run(job):
    return read_attempt(lambda: job, f"synthetic-{job.world_size}", str(id(job))).run
