"""Lines as Megatrace and NCCL write them."""

EPOCH_NS = 1_700_000_000 * 10**9


def megatrace_line(rank, count, at_ns, *, save=1, name="AllReduce", size=8, address=0xA0, hash=""):
    seconds, fraction = divmod(EPOCH_NS + at_ns, 10**9)
    tail = f" groupHash {hash}" if hash != "" else ""
    return (
        f"[save_count {save}] [{seconds}.{fraction:09d}] [Rank {rank}] Fun {name} Data {size} "
        f"stream {address:#x} opCount {count}{tail}\n"
    )


def megatrace_run(rank, calls=30, *, start_s=0, **fields):
    return "".join(
        megatrace_line(rank, count, start_s * 10**9 + count * 10**8, **fields)
        for count in range(calls)
    )


class Process:
    """Rank `rank` of a job with two devices on each host."""

    def __init__(self, rank, *, pid=None, host=None, prefix=""):
        self.device = rank % 2
        self.rank = rank
        self.pid = pid or 100 + rank
        host = host or f"node{'ba'[rank // 2 % 2]}{rank // 4}"
        self.head = f"{prefix}{host}:{self.pid}:{self.pid + 7} [{self.device}] NCCL INFO "

    def pointer(self, comm):
        return f"0x55{self.pid:04x}{comm:02x}0"

    def born(self):
        return f"{self.head}Bootstrap : Using eth0:10.0.0.1<0>\n"

    def init(self, comm, place, size, name=""):
        line = (
            f"{self.head}comm {self.pointer(comm)} rank {place} nranks {size} "
            f"cudaDev {self.device} nvmlDev {self.device} busId {self.device + 1}b000 {name}"
        ).rstrip()
        return (f"{line}- Init START\n" if name else "") + f"{line} - Init COMPLETE\n"

    def call(self, comm, size, opcount, name="AllReduce", count=8, *, datatype=0, root=0, tail=""):
        return (
            f"{self.head}{name}: opCount {opcount:x} sendbuff 0x7f00 recvbuff (nil) count {count} "
            f"datatype {datatype} op 0 root {root} comm {self.pointer(comm)} [nranks={size}] "
            f"stream 0x5fe0{tail}\n"
        )


def nccl_run(rank, size=4, calls=5, name="commId 0xa1", **identity):
    process = Process(rank, **identity)
    lines = [process.call(0, size, number, count=number + 1) for number in range(calls)]
    return process.born() + process.init(0, rank, size, name) + "".join(lines)


def column(evidence, name, rank):
    return getattr(evidence.operations, name)[evidence.rows_of_rank(rank)].tolist()
