"""Write and read a job as the artifacts of its MLflow run: Parquet files and a manifest."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import (
    EMPTY,
    Job,
    Rank,
    check_version,
    concatenate,
    load_stored,
    make_table,
    shared_facts,
)
from scalability_profiling.shared.job.tables import Table, count_rows, select, share_rows
from scalability_profiling.shared.masking import mask_facts
from scalability_profiling.shared.nesting import load_json

MANIFEST = "manifest.json"

_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.string()}
_RANKS = pa.schema({"rank": pa.int64(), **dict.fromkeys(("host", "status", "info"), pa.string())})
#: Row groups are small, since the live publisher has one of each table in memory.
_ROWS_PER_GROUP, _RANKS_PER_GROUP = 2**15, 1024


def tables_folder(tags: Mapping[str, str]) -> str:
    """Return the folder of artifacts that holds the tables of a run with these tags."""
    latest = tags.get(schema.TAG_TABLES, "")
    return f"{schema.ARTIFACT_FOLDER}/{latest}" if latest.isalnum() else schema.ARTIFACT_FOLDER


def write_artifacts(job: Job | Iterable[Rank], folder: Path) -> list[Path]:
    """Write a job, or its ranks one after another, into the folder. Returns the files' paths.

    The manifest comes last, and must be uploaded last.
    """
    version = schema.WHOLE_FORMAT
    with contextlib.ExitStack() as stack:
        files = {name: _TableFile(name, folder, stack) for name in schema.TABLES}
        paths = [folder / "ranks.parquet"]
        listing = stack.enter_context(pq.ParquetWriter(paths[0], _RANKS, compression="zstd"))
        rows: list[dict[str, object]] = []
        for rank in job.ranks.values() if isinstance(job, Job) else job:
            if len(rows) == _RANKS_PER_GROUP:
                listing.write_table(pa.Table.from_pylist(rows, _RANKS))
                rows.clear()
            info = json.dumps(rank.stored, sort_keys=True)
            rows.append(
                {"rank": rank.number, "host": rank.info.host, "status": rank.status, "info": info}
            )
            version = max(version, rank.info.format_version)
            for name, file in files.items():
                file.add(rank.number, rank.tables[name])
            del rank  # Before the next one is read.
        listing.write_table(pa.Table.from_pylist(rows, _RANKS))
        for file in files.values():
            file.write_waiting()
    paths += [file.path for file in files.values() if file.has_rows]
    manifest = {"format_version": version, "sha256": {path.name: _digest(path) for path in paths}}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
    return [*paths, folder / MANIFEST]


class _TableFile:
    """Writes one table of all ranks, a row group at a time, so that it is never in memory whole."""

    def __init__(self, name: str, folder: Path, closing: contextlib.ExitStack) -> None:
        self.path = folder / f"{name}.parquet"
        self._name, self._closing = name, closing
        self._waiting: dict[int, Table] = {}
        self._waiting_rows = 0
        self._writer: pq.ParquetWriter | None = None

    @property
    def has_rows(self) -> bool:
        return self._writer is not None

    def add(self, rank: int, table: Table) -> None:
        rows = count_rows(table)
        for first in range(0, rows, _ROWS_PER_GROUP):
            is_whole = rows <= _ROWS_PER_GROUP
            part = table if is_whole else select(table, slice(first, first + _ROWS_PER_GROUP))
            self._waiting[rank] = part
            self._waiting_rows += count_rows(part)
            if self._waiting_rows >= _ROWS_PER_GROUP or not is_whole:
                self.write_waiting()

    def write_waiting(self) -> None:
        if not self._waiting:
            return
        self._writer = self._writer or self._closing.enter_context(self._open())
        parts = list(self._waiting.values())
        owners = np.array(list(self._waiting), dtype=np.int32).repeat([*map(count_rows, parts)])
        rows = {"rank": owners, **concatenate(self._name, parts)}
        self._writer.write_table(pa.table(rows, self._writer.schema))
        self._waiting, self._waiting_rows = {}, 0

    def _open(self) -> pq.ParquetWriter:
        kinds = schema.TABLES[self._name]
        types = {"rank": pa.int32(), **{c: _TYPES[kind] for c, kind in kinds.items()}}
        whole_numbers = [c for c in types if pa.types.is_integer(types[c])]
        # Times and counters hardly ever repeat, so a dictionary of them is slow and large.
        repeating = [c for c in types if c not in whole_numbers and not c.endswith(("_ns", "_j"))]
        return pq.ParquetWriter(
            self.path,
            pa.schema([pa.field(c, kind, nullable=False) for c, kind in types.items()]),
            compression="zstd",
            use_dictionary=repeating,
            write_statistics=False,
            column_encoding=dict.fromkeys(whole_numbers, "DELTA_BINARY_PACKED"),
        )


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def read_artifacts(fetch: Callable[[str], bytes], skip: Collection[str] = ()) -> Job:
    """Read a job from its artifacts, leaving the tables in `skip` empty.

    `fetch` returns a file's bytes by its name, or raises DamagedRunError.
    """
    try:
        manifest = load_json(fetch(MANIFEST))
        check_version(manifest["format_version"])
        digests = dict(manifest["sha256"])
    except DamagedRunError:
        raise
    except (ValueError, KeyError, TypeError):
        raise DamagedRunError(f"its artifact {MANIFEST} is not readable") from None

    def load(name: str) -> pq.ParquetFile | None:
        file_name = f"{name}.parquet"
        if file_name not in digests or name in skip:
            return None
        data = fetch(file_name)
        if hashlib.sha256(data).hexdigest() != digests[file_name]:
            raise DamagedRunError(
                f"its artifact {file_name} is damaged (its checksum differs); "
                "`scalability sync` on the job's spool restores it"
            )
        metadata, kinds = pq.read_metadata(pa.BufferReader(data)), schema.TABLES.get(name, {})
        texts = [column for column in metadata.schema.names if kinds.get(column) is str]
        return pq.ParquetFile(pa.BufferReader(data), metadata=metadata, read_dictionary=texts)

    listed = load("ranks")
    if listed is None:
        raise DamagedRunError(f"its {MANIFEST} lists no ranks.parquet")
    infos = map(load_stored, listed.read(["info"], use_threads=False)["info"].to_pylist())
    ranks, rank = {}, None
    for info in infos:
        rank = ranks[info["rank"]] = Rank(shared_facts(mask_facts(info), rank), dict(EMPTY))
    for name in schema.TABLES:
        for number, part in _parts_by_rank(name, load(name)):
            if number not in ranks:
                continue
            tables = ranks[number].tables
            if tables[name] is not EMPTY[name]:  # The rank began in the row group before.
                part = concatenate(name, [tables[name], part])
            tables[name] = part
    return Job(ranks)


def _parts_by_rank(name: str, file: pq.ParquetFile | None) -> Iterator[tuple[int, Table]]:
    """Yield a rank's number and its rows, once for each row group that has some of them."""
    if file is None:
        return
    for index in range(file.num_row_groups):
        group = file.read_row_group(index, use_threads=False)
        whole = make_table(name, {c: _to_numpy(group[c]) for c in group.column_names})
        owners = _to_numpy(group["rank"])
        firsts = np.flatnonzero(np.append(len(owners) > 0, owners[1:] != owners[:-1]))
        counts = np.diff(firsts, append=len(owners)).tolist()
        yield from zip(owners[firsts].tolist(), share_rows(whole, counts), strict=True)


def _to_numpy(column: pa.ChunkedArray) -> NDArray[Any]:
    """Convert an Arrow column to a NumPy array.

    Arrow's own `to_numpy` imports pandas, which takes longer than reading a study.
    """
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if array.null_count:
        return np.array(array.to_pylist(), dtype=object)
    if pa.types.is_dictionary(array.type):
        names = np.array(array.dictionary.to_pylist(), dtype=object)
        return names[np.from_dlpack(array.indices).astype(np.intp)]
    return np.from_dlpack(array)
