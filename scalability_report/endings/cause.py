"""Choose the first cause among the clues to a job's end, and put it into a sentence."""

from __future__ import annotations

import re
import signal
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Final, Literal, cast, get_args

from scalability_profiling.shared.masking import known_secrets, mask
from scalability_profiling.shared.wording import listing, named, printable
from scalability_report.endings import spellings
from scalability_report.endings.clues import Clue, ErrorReport, Exit, Kind, Setup, Stop, Transcript
from scalability_report.endings.mismatches import compare_fingerprints
from scalability_report.endings.standing import Standing, find_standing, ranks_of

#: What tells failures of one kind apart, where they have different remedies.
Detail = Literal[
    "",
    "device",
    "host",
    "hardware",
    "sigkill",
    "crash",
    "node_failure",
    "outside",
    "unexplained",
    "rendezvous",
    Setup,
]

#: So much of a line is quoted. CUDA's out-of-memory message gives its sizes within that.
MAX_QUOTED: Final = 300
_ON_DEVICE: Final = re.compile(r"CUDA|Cuda|HIP|XPU|MPS|GPU|CUBLAS|CUDNN|OutOfMemoryError")
_PEER: Final = re.compile(r"(?:peer|to) \[?([\w.-]+)\]?(?:<|:)\d+")
#: Within an error's text, where its own words begin.
_LOGGER: Final = re.compile(r".*?(?:terminated with exception: |what\(\): +|(?=NCCL WARN))")
#: torch puts NCCL's reason last, behind more standard text than is quoted.
_BEFORE_REASON: Final = re.compile(r"(?<=Error: ).*(?=Last error: \S)")
#: Errors whose texts agree this far, apart from numbers, are one error on several ranks.
_SAME_LENGTH: Final = 48
_PREDICATES: Final[dict[Kind, str]] = {
    "exception": "raised an exception",
    "out_of_memory": "ran out of memory",
    "device_error": "had an error on the GPU",
}
_STOPPED: Final[dict[str, tuple[Kind, Detail, str]]] = {
    "time_limit": ("time_limit", "", "the job reached its time limit"),
    "node_failure": ("killed", "node_failure", "a node of the job failed"),
    "preempted": ("killed", "outside", "the job was preempted or requeued"),
    "cancelled": ("killed", "outside", "the job was ended from outside"),
    "signalled": ("killed", "outside", "the job was ended from outside"),
}


@dataclass(frozen=True)
class Failure:
    """The first cause of a job's end."""

    kind: Kind
    #: The global ranks that the cause began on. Empty if the output does not single any out.
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    #: What happened, as a clause such as "rank 2 on node-a ran out of memory".
    summary: str
    #: The line that shows it, with its secrets masked.
    message: str
    file: str
    #: The innermost frame of the user's own code, as `file:line in function`.
    code_line: str | None = None
    detail: Detail = ""

    @property
    def sentence(self) -> str:
        """The summary and the line that shows it, in one line."""
        return f"{self.summary}: {self.message}"

    @property
    def explains_waits(self) -> bool:
        """Whether this is why other ranks timed out, rather than what a hang ended in."""
        return self.kind != "time_limit" and self.detail not in ("outside", "unexplained")


def quote(text: str) -> str:
    """Return the start of a job's line, fit to be shown and without its secrets."""
    text = printable(" ".join(mask(text, known_secrets()).split()))
    return text if len(text) <= MAX_QUOTED else f"{text[:MAX_QUOTED]}..."


def first_cause(found: Transcript) -> Failure | None:
    """Return why a job failed, or None if its output shows no failure.

    A job whose ranks only timed out has hung, and its failure is then "unexplained".
    """
    clues = find_standing(found)
    stops = {one.reason: one for one in reversed(clues.stops)}
    stops |= {one.reason: one for one in clues.stops if one.speaker.host}
    errors = {kind: [e for e in clues.causes if e.kind == kind] for kind in get_args(Kind)}
    signals = [one for one in clues.exits if _is_death(one, clues)]
    if telling := [one for one in clues.causes if one.kind in ("device_error", "out_of_memory")]:
        # A broken GPU gives its peers errors of their own, sometimes earlier in the file.
        broken = [one for one in errors["device_error"] if "ECC" in one.text]
        return _of_errors((broken or telling)[0], clues)
    if mismatches := [one for one in clues.causes if one.kind == "mismatch"]:
        return _of_mismatch(mismatches, clues)
    if "oom_kill" in stops:
        return _of_oom_kill(stops["oom_kill"], signals, clues)
    if "node_failure" in stops:
        return _of_stop(stops["node_failure"])
    raised = errors["exception"]
    if signals and (not raised or _failed_first(signals[0], raised, clues)):
        return _of_signals(signals, clues)
    if raised:
        # Of tracebacks without a rank, an early one may have been caught.
        placed = [one for one in raised if one.speaker.rank is not None]
        return _of_errors(placed[0] if placed else raised[-1], clues)
    if links := [one for one in clues.causes if one.kind == "network"]:
        return _of_network(links, found)
    if errors["killed"]:
        return _of_interruption(errors["killed"][0], clues)
    for reason in ("time_limit", "preempted"):
        if reason in stops:
            return _of_stop(stops[reason])
    cancelled = stops.get("cancelled")
    if cancelled and not any(one.order < cancelled.order for one in (*clues.exits, *clues.echoes)):
        return _of_stop(cancelled)
    return _unexplained(clues) or (_of_stop(stops["signalled"]) if "signalled" in stops else None)


def _failure(
    kind: Kind, ranks: Collection[int], hosts: Iterable[str | None], summary: str, clue: Clue
) -> Failure:
    logger = _LOGGER.match(clue.text)
    code_line = clue.code_line if isinstance(clue, ErrorReport) else None
    text = clue.text[logger.end() :] if logger else clue.text
    if len(text) > MAX_QUOTED:
        text = _BEFORE_REASON.sub("... ", text, count=1)
    return Failure(
        kind=kind,
        ranks=tuple(sorted(ranks)),
        hosts=tuple(dict.fromkeys(filter(None, hosts))),
        summary=printable(summary),
        message=quote(text),
        file=printable(str(clue.speaker.file)),
        code_line=code_line and quote(code_line),
    )


def _hosts(ranks: Collection[int], clues: Standing, *more: Clue) -> list[str]:
    """Return the hosts of some ranks, or else those of the clues."""
    hosts = [clues.roster.host_of_rank.get(rank) for rank in sorted(ranks)]
    return list(dict.fromkeys(filter(None, hosts if ranks else (c.speaker.host for c in more))))


def _who(ranks: Collection[int], hosts: Collection[str], clue: Clue | None = None) -> str:
    if not ranks and clue and clue.speaker.local_rank is not None:
        return f"local rank {clue.speaker.local_rank} of {listing(hosts, 3) or 'a node'}"
    return (named(ranks) if ranks else "a rank") + (f" on {listing(hosts, 3)}" if hosts else "")


def _is_death(one: Exit, clues: Standing) -> bool:
    """Whether a signal ended a process of its own accord. The watchdog aborts ranks that wait."""
    return one.code < 0 and one.code != -signal.SIGABRT and one.speaker.rank not in clues.victims


def _failed_first(death: Exit, raised: list[ErrorReport], clues: Standing) -> bool:
    """Whether a launcher saw this death before the failure of any rank that raised an exception."""
    firsts = [one for one in clues.exits if one.is_first] or clues.exits
    return firsts[0].code < 0 and death.speaker.rank not in ranks_of(raised)


def _gist(error: ErrorReport) -> str:
    if error.kind == "out_of_memory":
        return ""
    words = re.sub(r"^.*?(?=(CUDA|HIP) error)|[\d\s]", "", error.text)
    return words[:_SAME_LENGTH]


def _of_errors(first: ErrorReport, clues: Standing) -> Failure:
    """Return the failure of all ranks that had the same error as `first`."""
    kind, gist = cast(Kind, first.kind), _gist(first)
    same = [one for one in clues.causes if one.kind == kind and _gist(one) == gist]
    first = next((one for one in same if one.code_line), first)
    ranks = ranks_of(same) or _ranks_by_exits(same, clues)
    hosts = _hosts(ranks, clues, *same)
    setup = spellings.setup_fault(first.text)
    predicate = "could not start" if setup == "command" else _PREDICATES[kind]
    who = "the job" if setup == "command" and not ranks else _who(ranks, hosts, first)
    failure = _failure(kind, ranks, hosts, f"{who} {predicate}", first)
    if setup:
        return replace(failure, detail=setup)
    if kind == "out_of_memory":
        return replace(failure, detail="device" if _ON_DEVICE.search(first.text) else "host")
    is_hardware = kind == "device_error" and spellings.HARDWARE.search(
        spellings.squeezed(first.text)
    )
    return replace(failure, detail="hardware" if is_hardware else "")


def _ranks_by_exits(errors: list[ErrorReport], clues: Standing) -> set[int]:
    """Return the ranks of errors that have no prefix, if the launcher's account leaves no doubt."""
    speakers = {(one.speaker.file, one.speaker.task) for one in errors}
    failed = [one for one in clues.exits if one.speaker.rank not in clues.victims]
    nearby = [one for one in failed if (one.speaker.file, one.speaker.task) in speakers]
    if any(one.speaker.local_rank is not None for one in errors):
        locals_ = {one.speaker.local_rank for one in errors}
        nearby = [one for one in nearby if one.speaker.local_rank in locals_]
        return ranks_of(nearby) if len(ranks_of(nearby)) <= len(errors) else set()
    ranks = ranks_of(nearby or failed)
    unplaced = [one for one in clues.echoes if one.speaker.rank is None]
    if not unplaced:
        return ranks if len(ranks) <= len(errors) else set()
    # Peers lose a connection only once the cause has exited, but they time out while it lives.
    is_sure = len(ranks) == 1 and all(one.kind == "closed" for one in unplaced)
    return ranks if is_sure and errors[0].order < unplaced[0].order else set()


def _of_interruption(error: ErrorReport, clues: Standing) -> Failure:
    if "KeyboardInterrupt" in error.text:
        failure = _failure("killed", (), (), "the job was interrupted", error)
        return replace(failure, detail="outside")
    ranks = ranks_of([error]) or _ranks_by_exits([error], clues)
    hosts = _hosts(ranks, clues, error)
    summary = f"{_who(ranks, hosts)} lost a data loader's worker to a signal"
    failure = _failure("killed", ranks, hosts, summary, error)
    if "Bus error" in error.text:
        return replace(failure, detail="shared_memory")
    return replace(failure, detail="sigkill" if "Killed" in error.text else "crash")


def _of_mismatch(errors: list[ErrorReport], clues: Standing) -> Failure:
    # The rank that notices a mismatch is as likely to be right as its peer.
    ranks, how = compare_fingerprints(errors)
    first = next((one for one in errors if one.speaker.rank in ranks), errors[0])
    summary = how or "ranks made collective calls that do not match"
    return _failure("mismatch", ranks, _hosts(ranks, clues), summary, first)


def _of_oom_kill(stop: Stop, signals: list[Exit], clues: Standing) -> Failure:
    killed = [one for one in signals if one.code == -signal.SIGKILL]
    ranks = ranks_of(killed) or ranks_of([one for one in clues.causes if one.kind == "killed"])
    hosts = _hosts(ranks, clues, *killed, stop)
    summary = f"{_who(ranks, hosts)} ran out of the host's memory"
    return replace(_failure("out_of_memory", ranks, hosts, summary, stop), detail="host")


def _of_signals(signals: list[Exit], clues: Standing) -> Failure:
    placed = [one for one in signals if one.speaker.rank is not None] or signals
    first = next((one for one in placed if one.is_first), placed[0])
    same = [one for one in placed if one.code == first.code]
    ranks, number = ranks_of(same), -first.code
    hosts = _hosts(ranks, clues, *same)
    name = next((one.name for one in signal.Signals if one == number), f"signal {number}")
    who = _who(ranks, hosts, first)
    summary = f"{who} {'were' if len(ranks) > 1 else 'was'} killed by {name}"
    details: dict[str, Detail] = {"SIGKILL": "sigkill", "SIGTERM": "outside", "SIGINT": "outside"}
    failure = _failure("killed", ranks, hosts, summary, first)
    return replace(failure, detail=details.get(name, "crash"))


def _of_network(errors: list[ErrorReport], found: Transcript) -> Failure:
    """Return the failure of a link. Ranks are named only if one host alone complains."""
    if spellings.RENDEZVOUS.search(spellings.squeezed(errors[0].text)):
        # Those that report it are the ones that came.
        summary = "the job's processes never all met, so it did not start"
        return replace(_failure("network", (), (), summary, errors[0]), detail="rendezvous")
    links = [(one.speaker.host, _peer(one, found)) for one in errors]
    reporters = {host for host, _ in links}
    first = errors[0]
    is_one_host = len(reporters) == 1 and (None not in reporters or len(errors) == 1)
    if is_one_host:
        ranks, (host, peer) = ranks_of(errors), links[0]
        summary = f"{_who(ranks, [host] if host else [])} had a network error"
        summary += f" towards {peer}" if peer else ""
        return _failure("network", ranks, links[0], summary, first)
    common = sorted(filter(None, set.intersection(*map(set, links))))
    summary = "several ranks had network errors"
    summary += f", all on links of {listing(common)}" if common else ""
    return _failure("network", (), common, summary, first)


def _peer(error: ErrorReport, found: Transcript) -> str | None:
    """Return the host at the other end of a failed connection, or else its address."""
    match = _PEER.search(error.text)
    return found.host_of_address.get(match[1], match[1]) if match else None


def _of_stop(stop: Stop) -> Failure:
    kind, detail, summary = _STOPPED[stop.reason]
    if stop.speaker.host:
        summary = f"the node {stop.speaker.host} failed"
    return replace(_failure(kind, (), [stop.speaker.host], summary, stop), detail=detail)


def _unexplained(clues: Standing) -> Failure | None:
    """Return the failure of a job whose output has only exits and echoes, if it has any."""
    quiet = [one for one in clues.exits if one.speaker.rank not in clues.victims]
    quiet = [one for one in quiet if one.speaker.rank is not None] or quiet
    has_timeouts = any(one.kind == "timeout" for one in clues.echoes)
    has_unplaced = any(one.speaker.rank is None for one in clues.echoes)
    is_placed = bool(ranks_of(quiet)) and not has_unplaced
    if quiet and not has_timeouts and (is_placed or not clues.echoes):
        first = next((one for one in quiet if one.is_first), quiet[0])
        how = "aborted" if first.code < 0 else f"exited with status {first.code}"
        # An excerpt may lack the error that would show this rank to be a victim.
        is_sure = first.code > 0 and len(ranks_of(quiet)) == 1
        ranks = ranks_of(quiet) if is_sure else set()
        alike = ranks_of([one for one in quiet if one.code == first.code])
        who = _who(alike, _hosts(alike, clues, first), first)
        summary = f"{who} {how}, and the output does not say why"
        kind: Kind = "killed" if first.code < 0 else "exception"
        failure = _failure(kind, ranks, _hosts(ranks, clues), summary, first)
    elif clues.echoes:
        what = "timed out waiting for" if has_timeouts else "lost the connection to"
        summary = f"ranks {what} a peer, and the output does not say why"
        failure = _failure("network", (), (), summary, clues.echoes[0])
    else:
        return None
    return replace(failure, detail="unexplained")
