"""Argument parsing for the `nbtensor` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import nbtensor
from nbtensor._cli import checkpoints, demo, installation, quantize, timings
from nbtensor._kernels.schemes import SCHEMES

FILES = "safetensors (or a directory or index of shards), .npy, .npz, GGUF or MXNet's .params"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        parser.exit(141)
    except KeyboardInterrupt:
        parser.exit(130, "nbtensor: interrupted\n")
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        parser.exit(1, f"nbtensor: {checkpoints.printable(str(error))}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbtensor", description=nbtensor.__doc__)
    parser.add_argument("--version", action="version", version=f"nbtensor {nbtensor.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser(
        "demo", help="learn, quantize and search an embedding of handwritten digits"
    )
    command.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    command.set_defaults(run=_demo)

    command = commands.add_parser("info", help="show the versions, processor, threads, cache and GPU")
    command.set_defaults(run=lambda _: installation.info())

    command = commands.add_parser("warm", help="compile the common kernels now, as for a container image")
    command.add_argument(
        "--dtype",
        action="append",
        choices=("float16", "bfloat16", "float32", "float64"),
        help="may be repeated (default: float32 and float64)",
    )
    command.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    command.set_defaults(
        run=lambda options: installation.warm(options.dtype or ("float32", "float64"), options.device)
    )

    command = commands.add_parser("inspect", help="list the tensors of a file")
    command.add_argument("file", metavar="FILE", help=FILES)
    command.set_defaults(run=lambda options: checkpoints.inspect(options.file))

    command = commands.add_parser(
        "convert", help="write a file as safetensors, GGUF, .npz or MXNet's .params"
    )
    command.add_argument("source", metavar="IN", help=FILES)
    command.add_argument("target", metavar="OUT", help="the file to write")
    command.add_argument("--to", choices=checkpoints.OUTPUT_FORMATS, help="(default: by the suffix)")
    command.set_defaults(run=lambda options: checkpoints.convert(options.source, options.target, options.to))

    command = commands.add_parser("quantize", help="shrink the float matrices of a checkpoint")
    command.add_argument("source", metavar="IN", help=FILES)
    command.add_argument("target", metavar="OUT", help="the safetensors or GGUF file to write")
    command.add_argument(
        "--to",
        choices=("safetensors", "gguf"),
        help="(default: gguf if OUT ends in .gguf and GGUF can hold the result, else safetensors)",
    )
    command.add_argument("--scheme", choices=SCHEMES, default="int8", help="(default: int8)")
    command.add_argument(
        "--block-size",
        type=int,
        metavar="N",
        help="values per scale (default: one scale per row or filter, or the scheme's own block size)",
    )
    command.add_argument("--asymmetric", action="store_true", help="with offsets, for int8 and int4")
    command.add_argument(
        "--clip", type=factor, default=1.0, help="the fraction of each range to cover, or mse to search"
    )
    command.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave matching tensors unquantized, such as '*embeddings*'; may be repeated",
    )
    command.set_defaults(run=_quantize)
    return parser


def factor(text: str) -> float | str:
    """Parse the value of --clip. argparse shows this function's name in its error message."""
    return text if text == "mse" else float(text)


def _demo(options: argparse.Namespace) -> None:
    device = nbtensor.empty(0, device=options.device).device
    demo.run(device)
    timings.run(device)


def _quantize(options: argparse.Namespace) -> None:
    settings = quantize.QuantizeOptions(
        options.scheme, options.block_size, not options.asymmetric, options.clip, options.keep
    )
    quantize.run(options.source, options.target, settings, options.to)
