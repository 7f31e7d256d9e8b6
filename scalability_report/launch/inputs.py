"""Find and hash the files that decide what a job does, to notice an edit between two jobs."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from scalability_profiling.shared.opened import SETTINGS_SUFFIXES, file_digest

#: A digest by path from the working directory. None: the file did not exist, so it is an output.
Digests = dict[str, str | None]


def find_code(command: Sequence[str], directory: Path) -> list[Path]:
    """Return the script or `-m` module, and the modules beside or below it that it imports."""
    if command[0] == "-m":
        root, found = directory, list(_files_of(f"{command[1]}.__main__", directory))
    else:
        root, found = (directory / command[0]).resolve().parent, [directory / command[0]]
    for path in found:
        imported = dict.fromkeys(_imports(path, root))
        found += [module for module in imported if module not in found]
    return found


def find_settings(arguments: Sequence[str], directory: Path) -> list[Path]:
    """Return the paths among a script's arguments whose suffix is that of a settings file."""
    named = [text for argument in arguments for text in {argument, argument.partition("=")[2]}]
    return [directory / text for text in sorted(named) if text.endswith(SETTINGS_SUFFIXES)]


def take_digests(paths: Iterable[Path], directory: Path) -> Digests:
    """Return each file's SHA-256 by its path from `directory`, or None if it cannot be hashed."""
    return {os.path.relpath(path, directory): file_digest(path) for path in paths}


def changed_files(digests: Mapping[str, str | None], directory: Path) -> list[str]:
    """Return the files that had a digest and no longer match it."""
    return [
        name
        for name, digest in digests.items()
        if digest and file_digest(directory / name) != digest
    ]


def _imports(path: Path, root: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # The job will say so in Python's own words.
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        base, names = root, [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            base = path.parents[min(node.level, len(path.parents)) - 1] if node.level else root
            names = [f"{node.module}.{name}" if node.module else name for name in names]
        for name in names:
            yield from _files_of(name, base)


def _files_of(module: str, base: Path) -> Iterator[Path]:
    for part in module.split("."):
        yield from filter(os.path.isfile, [base / f"{part}.py", base / part / "__init__.py"])
        base /= part
