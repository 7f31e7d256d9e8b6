"""What to do next, for every verdict."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable, Iterator
from typing import Final

from scalability_profiling.shared.wording import listing, named, printable
from scalability_report.diagnosis.examination import Examination
from scalability_report.diagnosis.hangs import Hang
from scalability_report.diagnosis.output.verdicts import leading_failure
from scalability_report.endings import Failure
from scalability_report.endings.cause import Detail

#: With more hosts than this at fault, the cause is not in the hosts.
_MAX_EXCLUDED: Final = 8
_RECORD: Final = "`scalability record --hang-timeout 300`"
_DUMPS: Final = (
    "To see who waits for whom next time, set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1, and give the dumps to this command."
)
_FINGERPRINTS: Final = (
    "Run it again with TORCH_DISTRIBUTED_DEBUG=DETAIL. It stops at the first call that differs, "
    "and names the ranks and their shapes."
)
_SAME_CALLS: Final = (
    "Every rank must make the same collective calls, in the same order and with the same shapes. "
    "Look for code that branches on the rank or the data, and for batches of uneven size."
)
_CHECKPOINTS: Final = "Submit it again, and let it resume from its last checkpoint."
_HOST_MEMORY: Final = (
    "Ask for more of the host's memory, as with `sbatch --mem=0` for all of it, or use fewer data "
    "loader workers and load checkpoints straight onto the GPU."
)
#: These failures are not in the script's code, or not where its traceback ends.
_REMEDIES: Final[dict[Detail, str]] = {
    "shared_memory": (
        "Shared memory is probably full. Check `df -h /dev/shm` in the job, and give a container "
        "more with `--shm-size` or `--ipc=host`, or use fewer data loader workers."
    ),
    "disk": (
        "A disk or a quota is full. Check `df -h`, `df -i` and your quota where the job writes its "
        "checkpoints, caches and temporary files."
    ),
    "port": (
        "Another process holds the port, often another job on the node. Choose a free one with "
        "MASTER_PORT or `torchrun --master-port`, and start only one launcher on each node."
    ),
    "gpu_choice": (
        "Each rank needs a free GPU of its own. Start no more ranks on a node than it has GPUs in "
        "CUDA_VISIBLE_DEVICES, call `torch.cuda.set_device(local_rank)` first, and look for other "
        "processes with `nvidia-smi`."
    ),
    "installation": (
        "The job's environment lacks a module, or has a build that does not fit the GPU or its "
        "driver. Check PYTHONPATH, and run `python -m torch.utils.collect_env` in the job."
    ),
    "download": (
        "The script could not reach a server, and compute nodes often have no internet. Download "
        "the files beforehand and work offline, as with HF_HUB_OFFLINE=1 or WANDB_MODE=offline."
    ),
    "command": (
        "Correct the command, its path or its arguments, and check that the job script activates "
        "the environment."
    ),
    "rendezvous": (
        "Check that every node started, that --nnodes or WORLD_SIZE is the number that you "
        "started, and that all have the same MASTER_ADDR and port and can reach it. A node that "
        "failed before it joined says why in its own output."
    ),
}


def next_steps(found: Examination) -> list[str]:
    """Return the steps that fit the verdict, the most useful first. There is always one."""
    steps: list[str] = []
    if failure := leading_failure(found):
        steps += _after_failure(failure, found)
    elif found.test == "parallel" and found.topologies:
        steps.append(
            "If these are not the job's groups, state them with --tp, --pp and --dp. Leave out "
            "--test-type to look for a hang or a slow rank."
        )
    elif found.hang:
        steps += _after_hang(found.hang, found)
    elif found.ending.was_killed:
        steps.append(
            "A recording does not show who killed it. Give this command the job's output too, or "
            "ask `sacct -j JOB -o State%30`."
        )
    steps += _after_slowness(found)
    return [printable(step) for step in steps or _without_fault(found)]


def _exclusion(hosts: Iterable[str | None], condition: str) -> Iterator[str]:
    """Yield the step that keeps a job off some hosts, unless they are unknown or too many."""
    names = list(dict.fromkeys(host for host in hosts if host and host != "localhost"))
    if 0 < len(names) <= _MAX_EXCLUDED:
        flag = shlex.quote(f"--exclude={','.join(names)}")
        yield f"{condition} keep the job off {listing(names, _MAX_EXCLUDED)} with `sbatch {flag}`."


def _on_hosts(ranks: Collection[int], found: Examination, condition: str) -> Iterator[str]:
    """Yield the step that excludes some ranks' hosts, or else says how to find them."""
    if hosts := [found.ending.hosts[rank] for rank in ranks if rank in found.ending.hosts]:
        yield from _exclusion(hosts, condition)
    else:
        who = named(ranks) if ranks else "the rank"
        yield (
            f"{condition} find the host of {who}, which NCCL_DEBUG=INFO prints, and keep the job "
            "off it with `sbatch --exclude=HOST`."
        )


def _after_failure(failure: Failure, found: Examination) -> Iterator[str]:
    place = f" at {failure.code_line}" if failure.code_line else ""
    if failure.detail == "unexplained":
        yield from _after_unexplained(failure, found)
    elif failure.detail in _REMEDIES:
        yield _REMEDIES[failure.detail]
    elif failure.kind == "exception":
        yield f"Fix the error{place or ' that this line shows'}."
        if failure.ranks:
            yield f"Start with the output of {named(failure.ranks)}, and ignore peers' timeouts."
        else:
            yield "To learn the rank, start the job with `torchrun --tee 3` or `srun --label`."
    elif failure.kind == "out_of_memory":
        if failure.detail == "host":
            yield _HOST_MEMORY
        else:
            yield (
                "Lower the micro-batch and accumulate more steps, recompute activations, or split "
                "the model further with FSDP, ZeRO or tensor parallelism."
            )
            yield (
                "If much memory is reserved but unallocated, set "
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If the job holds little of it, "
                "look for another process on that GPU with `nvidia-smi`."
            )
        if place:
            yield f"The allocation that failed was{place}."
    elif failure.kind == "device_error":
        yield from _after_device_error(failure, found)
    elif failure.kind == "network":
        hosts = listing(failure.hosts) or "the job's nodes"
        yield (
            f"Check the links of {hosts} with `ibstat` or `ip link`, and that NCCL_SOCKET_IFNAME, "
            "NCCL_IB_HCA and MASTER_ADDR name what every node can reach."
        )
        yield from _exclusion(failure.hosts, "If the settings are right,")
        yield "A peer that dies gives the same error, so read the other nodes' output too."
    elif failure.kind == "mismatch":
        yield f"The call is{place}. {_SAME_CALLS}" if place else _SAME_CALLS
        if "Detected mismatch" not in failure.message:
            yield _FINGERPRINTS
    elif failure.kind == "time_limit" and found.ending.has_trained:
        yield (
            "Training had ended before the limit. Check that its last checkpoint is whole. Either "
            "what follows training needs more time, or a rank hung on its way out."
        )
    elif failure.kind == "time_limit":
        yield "Ask for more time, as with `sbatch --time`, or resume from the last checkpoint."
        yield (
            "If it had stopped making progress before the limit, it hung. Give "
            "`init_process_group` a timeout that is shorter than the limit, to learn where."
        )
    else:
        yield from _after_kill(failure)


def _after_device_error(failure: Failure, found: Examination) -> Iterator[str]:
    if failure.detail == "hardware":
        condition = "This points to the hardware, so"
    else:
        near = f" It surfaced at {failure.code_line}." if failure.code_line else ""
        yield (
            "Run it again with CUDA_LAUNCH_BLOCKING=1 to get the line that launched the kernel. "
            f"An index out of range is the usual cause.{near}"
        )
        condition = "If it fails only there,"
    if failure.hosts:
        yield from _exclusion(failure.hosts, condition)
    else:
        yield from _on_hosts(failure.ranks, found, condition)
    if failure.detail == "hardware":
        yield "Send the node's administrators the output of `nvidia-smi -q -d ECC` and `dmesg`."


def _after_kill(failure: Failure) -> Iterator[str]:
    if failure.detail == "sigkill":
        yield (
            "SIGKILL most often comes from the kernel when the host's memory runs out. Check with "
            "`dmesg -T | grep -i oom` on the node, or `sacct -j JOB -o State,MaxRSS`."
        )
        yield _HOST_MEMORY
    elif failure.detail == "crash":
        yield "Native code crashed. Run it again with PYTHONFAULTHANDLER=1 to get the line of code."
        if "SIGBUS" in failure.summary:
            yield "A bus error often means that /dev/shm is full. Give the container more of it."
        yield from _exclusion(failure.hosts, "If it crashes only there,")
    elif failure.detail == "node_failure":
        yield from _exclusion(failure.hosts, "Until it is repaired,")
        yield _CHECKPOINTS
    else:
        yield (
            "The job did not fail by itself. `sacct -j JOB -o State%30` says who ended it; outside "
            "SLURM, look for a closed terminal or a `timeout`."
        )
        yield _CHECKPOINTS


def _after_unexplained(failure: Failure, found: Examination) -> Iterator[str]:
    if ranks := failure.ranks or found.ending.silent:
        yield f"Read the last lines of {named(ranks)}, which left no error here."
    yield "Give this command the whole output of every node, with its standard error."
    yield (
        "If that says no more, run it again with NCCL_DEBUG=WARN and PYTHONFAULTHANDLER=1, and "
        "put torch.distributed.elastic's `@record` on the main function."
    )


def _after_hang(hang: Hang, found: Examination) -> Iterator[str]:
    ranks = hang.culprits or hang.suspects
    kinds = {cause.kind for cause in hang.causes}
    states = found.topologies[0].evidence.ranks if found.topologies else {}
    lines = list(dict.fromkeys(states[r].line for r in ranks if r in states and states[r].line))
    if lines:
        yield f"Read the code at {listing(lines, 3)}, where {named(ranks)} was last seen."
    if kinds & {"mismatch", "deadlock"}:
        yield _SAME_CALLS
        yield _FINGERPRINTS
    elif "stalled" in kinds:
        yield f"Check the GPUs and links of {named(ranks)} with `nvidia-smi` and `dmesg`."
    elif ranks:
        yield (
            f"Read the last lines that {named(ranks)} printed. Look for an error, a slow data "
            "loader or checkpoint, or a branch that skips a collective."
        )
    else:
        yield "Give this command every rank's output or dump, and the job's size with --world-size."
        yield _FINGERPRINTS
    if not lines:
        yield (
            "To get the line of code where a rank is stuck, run `py-spy dump --pid PID` while it "
            f"hangs, or start the job with {_RECORD}."
        )
    if not hang.culprits:
        yield _DUMPS
    elif not kinds & {"mismatch", "deadlock"}:
        yield from _on_hosts(ranks, found, "If the code is not at fault,")


def _after_slowness(found: Examination) -> Iterator[str]:
    if found.timing and (ranks := [slow.rank for slow in found.timing.slow_ranks]):
        yield (
            f"Check whether {named(ranks)} had more work or slower input than the others, and look "
            "for throttling or another process with `nvidia-smi -q -d PERFORMANCE,PIDS`."
        )
        yield from _on_hosts(ranks, found, "If the work was equal,")
    elif found.timing and (ranks := list(found.timing.inseparable)):
        yield (
            f"Look at what {named(ranks)} share, such as a host or a file system. To tell them "
            "apart, run the job with `scalability record --collectives timed`."
        )


def _without_fault(found: Examination) -> Iterator[str]:
    is_measured = found.timing is not None and not found.blind_spots
    if found.ending.has_diverged:
        yield (
            "The last loss is not a finite number. Go back to a checkpoint from before that, and "
            "check the learning rate, the precision and the data."
        )
    elif found.ending.ended_well:
        yield "The job ended well, so there is nothing to repair."
    else:
        yield (
            "Nothing here says whether the job ran to its end. If it did not, give this command "
            f"its whole output too. If it is stuck, start it again with {_RECORD}."
        )
    if is_measured:
        yield "If it is still too slow, `scalability study` shows where all ranks lose their time."
    elif found.test == "hang" and found.topologies:
        yield "Leave out --test-type to look for slow ranks too."
    else:
        yield "To look for slow ranks, run the job with `scalability record --collectives timed`."
