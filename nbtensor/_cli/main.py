"""Argument parsing for the `nbtensor` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import nbtensor
from nbtensor._cli import demo, timings


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="nbtensor", description=nbtensor.__doc__)
    parser.add_argument("--version", action="version", version=f"nbtensor {nbtensor.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="learn, quantize and search an embedding of handwritten digits")
    parser.parse_args(arguments)
    demo.run()
    timings.run()
