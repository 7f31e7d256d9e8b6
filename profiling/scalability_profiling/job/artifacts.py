"""A job as a few Parquet files and a manifest: the artifacts of its MLflow run."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scalability_profiling import schema
from scalability_profiling.errors import DamagedRunError
from scalability_profiling.job.data import Job, Rank, check_version, concatenate, make_table, select

MANIFEST = "manifest.json"


def write_artifacts(job: Job, folder: Path) -> list[Path]:
    """The files written. The manifest comes last, and must be uploaded last."""
    ranks = list(job.ranks.values())
    tables: dict[str, dict[str, Any]] = {
        "ranks": {
            "rank": [rank.number for rank in ranks],
            "host": [rank.info["host"] for rank in ranks],
            "status": [rank.status for rank in ranks],
            "info": [json.dumps(rank.info, sort_keys=True) for rank in ranks],
        }
    }
    for name in schema.TABLES:
        parts = [rank.tables[name] for rank in ranks]
        rows = [len(next(iter(part.values()))) for part in parts]
        if any(rows):
            numbers = np.repeat(np.array(list(job.ranks), dtype=np.int32), rows)
            tables[name] = {"rank": numbers, **concatenate(name, parts)}
    paths = []
    for name, columns in tables.items():
        paths.append(folder / f"{name}.parquet")
        pq.write_table(pa.table(columns), paths[-1], compression="zstd")
    manifest = {
        "format_version": schema.FORMAT_VERSION,
        "sha256": {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
    return [*paths, folder / MANIFEST]


def read_artifacts(fetch: Callable[[str], bytes]) -> Job:
    """`fetch` gives a file's bytes by its name, or raises DamagedRunError."""
    try:
        manifest = json.loads(fetch(MANIFEST))
        check_version(manifest["format_version"])
        digests = dict(manifest["sha256"])
    except DamagedRunError:
        raise
    except (ValueError, KeyError, TypeError):
        raise DamagedRunError(f"its artifact {MANIFEST} is not readable") from None

    def load(name: str) -> dict[str, Any] | None:
        file_name = f"{name}.parquet"
        if file_name not in digests:
            return None
        data = fetch(file_name)
        if hashlib.sha256(data).hexdigest() != digests[file_name]:
            raise DamagedRunError(
                f"its artifact {file_name} is damaged (its checksum differs); "
                "`scalability sync` on the job's spool restores it"
            )
        table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        return {column: table[column].to_numpy() for column in table.column_names}

    listed = load("ranks")
    if listed is None:
        raise DamagedRunError(f"its {MANIFEST} lists no ranks.parquet")
    infos = [json.loads(text) for text in listed["info"]]
    ranks = {info["rank"]: Rank(info, {}) for info in infos}
    for name in schema.TABLES:
        columns = load(name)
        whole = concatenate(name, []) if columns is None else make_table(name, columns)
        owners = np.array([]) if columns is None else columns["rank"]
        for number, rank in ranks.items():
            key = owners.dtype.type(number)  # Another type would convert the whole column.
            rows = slice(owners.searchsorted(key), owners.searchsorted(key, side="right"))
            rank.tables[name] = select(whole, rows)
    return Job(ranks)
