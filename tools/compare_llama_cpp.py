"""Compare a calibrated model of ours with llama.cpp's Q4_K_M, at no greater size.

llama.cpp measures the KL divergence of each file from float32, on text that calibration did not see. It also
gets our calibration text, for an importance matrix. Its programs must be on the PATH.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import nbtensor as nbt

sys.path.insert(0, str(Path(__file__).parents[1] / "notebooks"))
import llama
import prose

LENGTH = 512  # tokens in a chunk, whose second half llama.cpp scores
CALIBRATION_CHUNKS, HELD_OUT_CHUNKS = 4, 4
CHUNKED = "-c", LENGTH, "-b", LENGTH, "--chunks"
FILES = {"plain.gguf": "Q4_K_M", "weighted.gguf": "Q4_K_M with an importance matrix", "ours.gguf": "nbtensor"}


def run(folder: Path, *command: object) -> str:
    done = subprocess.run(
        [*map(str, command)], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def write_float32(folder: Path, model: nbt.nn.Module) -> None:
    nbt.io.save_gguf(folder / "float32.gguf", model.state_dict(), pretrained=llama.download())
    (folder / "calibration.txt").write_text(prose.calibration(), "utf-8")
    (folder / "held_out.txt").write_text(prose.held_out(), "utf-8")


def write_theirs(folder: Path) -> None:
    run(folder, "llama-quantize", "float32.gguf", "plain.gguf", "Q4_K_M")
    run(folder, "llama-imatrix", "-m", "float32.gguf", "-f", "calibration.txt", *CHUNKED, CALIBRATION_CHUNKS)
    run(folder, "llama-quantize", "--imatrix", "imatrix.gguf", "float32.gguf", "weighted.gguf", "Q4_K_M")


def write_ours(folder: Path, model: nbt.nn.Module, tokens: np.ndarray) -> None:
    header = (folder / "float32.gguf").stat().st_size - nbt.nn.quantization_report(model).nbytes
    padding = 32 * len(model.state_dict())  # at most
    budget = (folder / "plain.gguf").stat().st_size - header - padding
    nbt.nn.quantize(model, ["q4_0", "q5_0", "q8_0"], calibration=list(tokens[:, None]), budget=budget)
    nbt.io.save_gguf(folder / "ours.gguf", model.state_dict(), pretrained=llama.download())


def compare(folder: Path) -> bool:
    """Return whether our file is closer to float32 than Q4_K_M is, and no larger."""
    scoring = "llama-perplexity", *CHUNKED, HELD_OUT_CHUNKS, "--kl-divergence-base", "logits"
    run(folder, *scoring, "-m", "float32.gguf", "-f", "held_out.txt")
    sizes, divergences = {name: (folder / name).stat().st_size for name in FILES}, {}
    for name, title in FILES.items():
        report = run(folder, *scoring, "-m", name, "--kl-divergence")
        ((mean, spread),) = re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", report)
        divergences[name] = float(mean)
        print(f"{title:<33}{sizes[name]:>12,} bytes, KL {float(mean):.4f} ± {float(spread):.4f}", flush=True)
    return all(figures["ours.gguf"] <= figures["plain.gguf"] for figures in (sizes, divergences))


def generate(folder: Path) -> None:
    options = "-n", 32, "-c", 128, "--temp", 0, "-no-cnv", "--no-warmup"
    print(
        run(folder, "llama-completion", "-m", "ours.gguf", "-p", llama.chat("Why is the sky blue?"), *options)
    )


def main(folder: Path) -> bool:
    model, tokenizer = llama.load()
    write_float32(folder, model)
    write_theirs(folder)
    write_ours(folder, model, prose.rows(tokenizer, prose.calibration(), CALIBRATION_CHUNKS, LENGTH))
    better = compare(folder)
    generate(folder)
    return better


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="where to leave the files, which take 1 GB"
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = parser.parse_args().keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        sys.exit(not main(folder))
