"""How torch, CUDA, NCCL, gloo and the schedulers spell what went wrong."""

from __future__ import annotations

import re
from typing import Final

from scalability_report.endings.clues import Echo, Kind, Setup, StopReason

TRACEBACK: Final = "Traceback (most recent call last)"
CHILD_FAILED: Final = "ChildFailedError"
TASK_FAILED: Final = "Exited with exit code"
NO_MEMORY: Final = (
    "out of memory",
    "OutOfMemoryError",
    "MemoryError",
    "can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "_STATUS_ALLOC_FAILED",
    "[Errno 12]",
    "Failed to CUDA calloc",
)
#: The first text that a line holds gives its reason, so the more telling come first.
STOPS: Final[dict[str, StopReason]] = {
    "DUE TO TIME LIMIT": "time_limit",
    "time limit for job execution has been reached": "time_limit",
    "job killed: walltime": "time_limit",
    "TERM_RUNLIMIT": "time_limit",
    "oom-kill event": "oom_kill",
    "oom_kill event": "oom_kill",
    "Exceeded job memory limit": "oom_kill",
    "Exceeded step memory limit": "oom_kill",
    "ut of memory: Kill": "oom_kill",
    "TERM_MEMLIMIT": "oom_kill",
    "DUE TO NODE FAILURE": "node_failure",
    "error: Node failure on": "node_failure",
    "DUE TO PREEMPTION": "preempted",
    "DUE TO JOB REQUEUE": "preempted",
    "DUE TO TASK FAILURE": "cleanup",
    " CANCELLED AT ": "cancelled",
    "death signal, shutting down workers": "cancelled",
    " got signal: ": "cancelled",
    "] Received SIGTERM: ": "signalled",
    "Detected KeyboardInterrupt, attempting": "signalled",
    "srun: Terminating ": "cleanup",
    "srun: First task exited": "cleanup",
    "srun: Job step aborted": "cleanup",
}


def unwrapped(pattern: str) -> re.Pattern[str]:
    """Compile a pattern for text that went through `squeezed`. Its own spaces are dropped too."""
    return re.compile(pattern.replace(" ", ""))


def squeezed(text: str) -> str:
    """Return text without white space, so that it reads the same wherever it was wrapped."""
    return "".join(text.split())


#: The driver's numbers for faults that end a process, from NVIDIA's catalogue of Xid errors.
_XID: Final = r"Xid \([^)]*\): "
_XIDS_OF_CODE, _XIDS_OF_HARDWARE = "13|31|43", "48|62|64|74|79|94|95|119|120|140"
HARDWARE: Final = unwrapped(rf"ECC|fallen off|{_XID}({_XIDS_OF_HARDWARE}),|NVLink|nvlink|hardware")
#: The processes never all met, so no collective was called.
_RENDEZVOUS: Final = r"\d+/\d+ clients joined|RendezvousTimeoutError|client socket has timed out"
RENDEZVOUS: Final = unwrapped(_RENDEZVOUS)

#: The first that matches decides. An error of the device is often reported through NCCL.
_MEANINGS: Final[dict[Kind | Echo, re.Pattern[str]]] = {
    "out_of_memory": unwrapped("|".join(re.escape(squeezed(text)) for text in NO_MEMORY)),
    "mismatch": unwrapped(
        r"Detected mismatch between collectives|op\.preamble\.length <= op\.nbytes"
        r"|Mismatched collective detected|[Mm]essage truncated : receiv|collective mismatch error"
        r"|Received data size doesn't match expected size"
        r"|DDP expects same model across all ranks|appears not to match (sizes|strides) of the same"
    ),
    "device_error": unwrapped(
        r"(CUDA|HIP)( driver| runtime)? error ?[:(]|(Cuda|CUDA|HIP) failure|unhandled cuda error"
        r"|ncclUnhandledCudaError|AcceleratorError|CU(BLAS|DNN|SPARSE)_STATUS_|cuDNN error"
        r"|ECC error|illegal memory access|device-side assert|fallen off the bus"
        r"|Memory access fault by GPU|HSA_STATUS_ERROR"
        rf"|{_XID}({_XIDS_OF_CODE}|{_XIDS_OF_HARDWARE}),"
    ),
    "network": unwrapped(
        r"Got completion|IBV_WC_\w+_ERR|Call to ibv_(modify|create|reg)\w+ failed|No route to host"
        r"|Network is unreachable|[Nn]o socket interface found|Unable to find address for"
        r"|Name or service not known|client socket has failed to connect"
        r"|NET/OFI.{0,80}completed with error|socket\w*Connect.{0,80}timed out"
        rf"|{_RENDEZVOUS}"
    ),
    "timeout": unwrapped(
        r"collective operation timeout|Timed out waiting \d+ms for|Socket Timeout|wait timeout"
        r"|failed to pass monitoredBarrier|store based barrier|Timed out after \d+ seconds waiting"
        r"|Application timeout caused pair closure|DistStoreError"
        r"|watchdog got stuck|NCCL operations have failed or timed out|Operation timed out!"
    ),
    "closed": unwrapped(
        r"Connection closed by (remote )?peer|ncclRemoteError|remote process exited"
        r"|(gloo|Gloo|NCCL|nccl|c10d|TCPStore|Net :|socket[A-Z]|RuntimeError|Dist\w+Error).*"
        r"(Connection (reset|refused)|Broken pipe|Socket closed|[Ff]ailed to recv)"
        r"|NCCL communicator was aborted|Rendezvous(Connection|Closed|State)Error|DistNetworkError"
        r"|Gloo connectFullMesh failed|BrokenPipeError|ConnectionResetError"
    ),
}
#: NCCL failed, and does not say that the fault was this rank's.
_VAGUE: Final = unwrapped(r"NCCL [Ee]rror|nccl(System|Internal)Error|gloo/transport|gloo::IoExc")
#: The shell, Python or argparse refused the command, so there is no traceback.
NOT_STARTED: Final = re.compile(
    r"\b(?:torchrun|python[\d.]*|deepspeed|accelerate|srun|mpirun): command not found"
    r"|python[\d.]*: (?:can't open file|No module named)|execve\(\): \S+ No such file"
    r"|\.py: error: (?:unrecognized arguments|the following arguments|argument )"
)
#: What is wrong around the script, whoever reports it. The first that matches decides.
_SETUP: Final[dict[Setup, re.Pattern[str]]] = {
    "shared_memory": unwrapped(
        r"(creating|attaching to) shared memory segment|out of shared memory"
        r"|(/dev/shm|</torch_).*No space left"
    ),
    "disk": unwrapped(r"No space left on device|Disk quota exceeded"),
    "port": unwrapped(r"[Aa]ddress already in use"),
    "gpu_choice": unwrapped(r"Duplicate GPU detected|invalid device ordinal|busy or unavailable"),
    "installation": unwrapped(
        r"no kernel image is available|driver version is insufficient|^ModuleNotFoundError"
        r"|driver on your system is too old"
    ),
    "download": unwrapped(r"HTTPS?ConnectionPool|urlopen error|^(httpx|httpcore)\.Connect"),
    "command": unwrapped(NOT_STARTED.pattern.replace(r"\b", "")),
}
_MISUSE: Final = unwrapped(r"ncclInvalid(Usage|Argument)")


def setup_fault(text: str) -> Setup | None:
    """Return what an error's text shows to be wrong with the job's setup, if anything."""
    text = squeezed(text)
    return next((fault for fault, pattern in _SETUP.items() if pattern.search(text)), None)


def meaning(text: str) -> Kind | Echo | None:
    """Return what an error's text shows, or None if it is no error that we know."""
    text = squeezed(text)
    if text.startswith("KeyboardInterrupt") or "iskilledbysignal" in text:
        return "killed"
    if setup_fault(text) or _MISUSE.search(text):
        return "exception"
    found = next((kind for kind, pattern in _MEANINGS.items() if pattern.search(text)), None)
    return found or ("closed" if _VAGUE.search(text) else None)


#: An exception's own line. NCCL's error names look alike, but only continue a message.
EXCEPTION: Final = re.compile(
    r"(?!nccl[A-Z])(?P<name>(?:[A-Za-z_]\w*\.)*"
    r"(?:\w*(?:Error|Exception)|KeyboardInterrupt|StopIteration))(?::|$)"
)
#: What ends a traceback, if the exception's name has none of the usual endings.
ANY_EXCEPTION: Final = re.compile(r"(?P<name>(?:[A-Za-z_]\w*\.)*[A-Z]\w*[a-z]\w*)(?:: |:?$)")
#: Launchers and data loaders raise these because a rank has failed or is being ended.
OF_LAUNCHERS: Final = re.compile(
    rf"{CHILD_FAILED}|SignalException|Process(Raised|Exited)Exception"
    r"|CalledProcessError.*(python|torchrun|deepspeed)|is killed by signal: (Terminated|Aborted)"
)
#: Errors that are printed without a traceback, by NCCL, torch's threads or the C++ runtime.
NATIVE_ERROR: Final = re.compile(
    r"NCCL WARN|terminated with exception|what\(\):|terminate called after throwing"
    r"|Watchdog caught collective|watchdog got stuck|failed to pass monitoredBarrier"
    r"|found async exception|Memory access fault by GPU|NVRM: Xid"
    r"|uncorrectable ECC error encountered"
    r"|^(?:CUDA|HIP) (?:error:|out of memory)|^Cuda failure"
)
FRAME: Final = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+)(?:, in (?P<function>\S+))?')
LIBRARY: Final = re.compile(r"(site|dist)-packages|^<|[/\\]lib[/\\]python\d|[/\\]torch[/\\]")
#: Python goes on after the traceback that follows these.
HARMLESS: Final = re.compile(r"Exception ignored|--- Logging error ---|Exception in thread")
#: A logger's words before a traceback that is only a warning, as torch.compile prints them.
WARNED: Final = re.compile(r"(?:\[?[WIV]\d{3,4} |.*\b(?:WARNING|DEBUG)\b).*Traceback \(most")
#: multiprocessing prints what goes wrong in this function at exit, and goes on.
FINALIZER: Final = "_run_finalizers"
#: A traceback that begins in one of these has passed through the whole script.
OUTERMOST: Final = ("<module>", "_run_module_as_main")
CHAINED: Final = re.compile(r"During handling of the above exception|was the direct cause of")
#: A script says so on the line after an error that it has caught.
RECOVERY: Final = re.compile(r"(?i)\W*(re-?trying|trying|skipping|skipped|falling back|continuing)")

#: A line of training: a step or an epoch with its number, a loss, or a progress bar's rate.
PROGRESS: Final = re.compile(
    rb"(?:step|iter(?:ation)?|epoch|batch)[ :=#\[]+\d|loss['\"]?[ :=]+\d|\d(?:it/s|s/it)"
)
#: A launcher or a trainer says this only if all went well.
VOUCHED_FINISH: Final = re.compile(
    r"'train_runtime'|train_runtime +=|worker group successfully finished"
    r"|max_(epochs|steps)=\d+` reached|Process \d+ exits successfully|\[after training is done\]"
    r'|"key": "run_stop".*"status": "success"'
)
_SAID_FINISH: Final = re.compile(
    r"(?i)(training (is |has |was )?(finished|completed?|done|ended)\b"
    r"|(finished|completed|done) training|(job|run) (finished|completed) successfully)"
    r"(?! epoch| step| for epoch|:? *\d+ ?%| with (errors?|(exit|return) (code|status):? [1-9]))"
)
_NOT_YET: Final = re.compile(r"(?i)\b(until|when|once|after|before|if|not|never)( the)? $")
#: Steps that are counted apart from those of training.
OTHER_PHASE: Final = re.compile(
    r"(?i)\b(warm-?up|val(id(ation|ating)?)?|eval(uation|uating)?|test(ing)?|sanity|calibrat\w+)"
    r"\W*(step|iter|epoch)"
)
NO_NUMBER_LOSS: Final = re.compile(r"(?i)loss['\"]?[ :=]+(nan|-?inf)\b")


def says_finished(text: str) -> bool:
    """Whether a line says that training is complete, and does not just look forward to it."""
    if VOUCHED_FINISH.search(text):
        return True
    said = _SAID_FINISH.search(text)
    return said is not None and not _NOT_YET.search(text, 0, said.start())
