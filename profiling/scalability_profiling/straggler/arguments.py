"""Megatron's four command-line flags for the straggler detector."""

from __future__ import annotations

import argparse
from typing import Any

from scalability_profiling.launcher import rank_and_size
from scalability_profiling.straggler.detector import DEFAULT_PORT, StragglerDetector


def add_straggler_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add Megatron's four straggler flags to the parser, and return it."""
    group = parser.add_argument_group("straggler")
    group.add_argument("--log-straggler", action="store_true", help="Compare the ranks' times.")
    group.add_argument(
        "--disable-straggler-on-startup",
        action="store_true",
        help="Collect nothing until a request to the control port.",
    )
    group.add_argument(
        "--straggler-ctrlr-port", type=int, default=DEFAULT_PORT, help="Rank 0's control port."
    )
    group.add_argument(
        "--straggler-minmax-count",
        type=int,
        default=1,
        help="How many of the slowest and fastest ranks to list.",
    )
    return parser


def configure_from_args(args: argparse.Namespace, **keywords: Any) -> StragglerDetector:
    """Return the detector, configured if --log-straggler was given. Keywords go to `configure`."""
    detector = StragglerDetector()
    if args.log_straggler:
        rank, world = rank_and_size()
        detector.configure(
            world,
            rank,
            mmcnt=args.straggler_minmax_count,
            port=args.straggler_ctrlr_port,
            enabled=not args.disable_straggler_on_startup,
            **keywords,
        )
    return detector
