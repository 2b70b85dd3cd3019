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
    showing = commands.add_parser(
        "demo", help="learn, quantize and search an embedding of handwritten digits"
    )
    showing.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    try:
        device = nbtensor.empty(0, device=parser.parse_args(arguments).device).device
    except (RuntimeError, ValueError) as error:
        parser.exit(1, f"nbtensor: {error}\n")
    demo.run(device)
    timings.run(device)
