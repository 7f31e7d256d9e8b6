"""The secrets that this process was given. An error may quote one without naming it."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from scalability_profiling.shared.masking.names import is_secret
from scalability_profiling.shared.masking.records import secret_values, split_arguments

_remembered: set[str] = set()


def remember_secrets(params: Mapping[str, str]) -> None:
    """Add the secrets in a recorder's params to those that are known."""
    _remembered.update(secret_values(params.items()))


def known_secrets() -> frozenset[str]:
    """Return the secrets in this process's variables, its arguments and its recorders' params."""
    variables = [(name, value) for name, value in os.environ.items() if is_secret(name, value)]
    # A library that cannot use a variable with a line break in it quotes that as an escape.
    variables += [(name, line) for name, value in variables for line in value.splitlines()]
    words = list(map(str, getattr(sys, "argv", ())))
    arguments = [(name, value) for _, name, value in split_arguments(words)]
    return secret_values([*variables, *arguments]) | _remembered
