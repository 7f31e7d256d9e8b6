"""Synthetic inputs far past the limits: the command, the file's name, and its content."""

from tests.support.log_lines import megatrace_run, nccl_run

TIMEOUT = (
    "[rank999999]:[E ProcessGroupNCCL.cpp:616] [Rank 999999] Watchdog caught collective operation "
    "timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, Timeout(ms)=600000)\n"
)

ABSURD = {
    "lists": ("study", "a.toml", lambda: "a = " + "[" * 100_000 + "]" * 100_000),
    "tables": ("study", "a.toml", lambda: "a = " + "{a = " * 100_000 + "1" + "}" * 100_000),
    "keys": ("study", "a.toml", lambda: "a." * 200_000 + "a = 1"),
    "headers": ("study", "a.toml", lambda: "[" + "a." * 200_000 + "a]"),
    "commas": ("report --csv", "a.csv", lambda: "," * 15_000_000),
    "commas in a row": ("report --csv", "a.csv", lambda: "gpus,time\n1,9\n8,2" + "," * 15_000_000),
    "watchdog": ("diagnose", "a.log", lambda: TIMEOUT),
    "Megatrace": ("diagnose", "a.log", lambda: megatrace_run(0) + megatrace_run(999_999)),
    "NCCL": ("diagnose", "a.log", lambda: nccl_run(0, 10**6) + nccl_run(999_999, 10**6)),
    "JSON": ("compare a.json", "a.json", lambda: '{"a":' * 100_000),
}
