"""A script for studies to launch. It needs no torch, and notes each start of each rank."""

import json
from pathlib import Path

from tests.support.processes import write_script

_SOURCE = """
    import json, os, subprocess, sys, time
    from pathlib import Path

    from scalability_profiling import Recorder

    size, rank = os.environ["WORLD_SIZE"], os.environ["RANK"]
    note = {"arguments": sys.argv[1:], "env": dict(os.environ), "pids": [os.getpid()]}
    if hang := Path(f"hang-{size}").exists():
        stubborn = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(600)"
        child = subprocess.Popen([sys.executable, "-c", stubborn], start_new_session=True)
        note["pids"].append(child.pid)
    Path(f".{os.getpid()}").write_text(json.dumps(note))
    Path(f".{os.getpid()}").rename(f"start-{time.time_ns()}-{rank}.json")
    if hang:
        time.sleep(600)
    if Path(f"fail-{size}").exists():
        sys.exit("out of memory, say")
    if not Path(f"idle-{size}").exists():
        with Recorder("own-name", strategy="own", profile=False) as recorder:
            for _ in recorder.epochs(2):
                for _ in recorder.steps(range(3)):
                    time.sleep(0.01)
"""


def write_probe():
    """A file named hang-N, fail-N or idle-N makes size N hang, fail or record nothing."""
    return write_script(_SOURCE)


def starts(rank="*"):
    return [json.loads(path.read_text()) for path in sorted(Path().glob(f"start-*-{rank}.json"))]


def sizes_started():
    return [int(note["env"]["WORLD_SIZE"]) for note in starts(rank=0)]


def reported(folder="out"):
    return json.loads(Path(folder, "report.json").read_text())


def write_layout_probe():
    """It takes a micro-batch and a mode. Larger is faster, until 8 runs out of memory."""
    source = """
        import sys, time
        from scalability_profiling import Recorder

        micro_batch = int(sys.argv[1])
        with open("tries", "a") as file:
            print(*sys.argv[1:], file=file)
        if micro_batch >= 8:
            bytearray(2**60)
        with Recorder("x", profile=False) as recorder:
            for _ in recorder.epochs(2):
                for _ in recorder.steps(range(3)):
                    time.sleep(0.2 / micro_batch**2)
    """
    return write_script(source)


def tries():
    return Path("tries").read_text().splitlines()
