"""Learn an embedding of handwritten digits, quantize it to int8, and classify by top-k search.

The data is the test set of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak
(1998), from the UCI Machine Learning Repository, as scikit-learn ships it: 1,797 images of 8 x 8.
"""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np

import nbtensor as nbt
from nbtensor import Tensor

HELD_OUT = 400
DIMENSIONS = 16
STEPS = 100
LEARNING_RATE = 1.0
INVERSE_TEMPERATURE = 20  # how strongly the loss favours the nearest neighbours
NEIGHBOURS = 3


def embed(images: Tensor, weights: Tensor) -> Tensor:
    return nbt.normalize(images @ weights)


def train(weights: Tensor, images: Tensor, labels: Tensor) -> float:
    """Train by neighbourhood components analysis, and return the final loss.

    The loss is the negative log-probability that a neighbour, drawn by similarity, has the image's label.
    """
    same = (labels[:, None] == labels).astype(nbt.float32)
    not_itself = nbt.eye(len(labels), dtype=nbt.float32, device=labels.device) * -1e9
    for _ in range(STEPS):
        points = embed(images, weights)
        probabilities = nbt.softmax(INVERSE_TEMPERATURE * points @ points.T + not_itself)
        loss = -nbt.log((probabilities * same).sum(axis=1)).mean()
        (grad,) = loss.gradient(weights)
        with nbt.no_grad():
            weights -= LEARNING_RATE * grad
    return loss.item()


@nbt.no_grad()
def accuracy(queries: Tensor, answers: Tensor, corpus: Tensor, labels: Tensor) -> float:
    """Return the accuracy of a k-nearest-neighbours vote, weighted by similarity."""
    similarity, nearest = nbt.top_k(queries @ corpus.T, NEIGHBOURS)
    votes = (labels[nearest][..., None] == nbt.arange(10, device=labels.device)) * similarity[..., None]
    return (votes.sum(axis=1).argmax(axis=1) == answers).mean().item()


def run(device: str = "cpu") -> float:
    """Print the held-out accuracy at each stage, and return the last."""
    random = np.random.default_rng(0)
    table = nbt.asarray(
        random.permutation(np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",")),
        device=device,
    )
    pixels, digits = table[:, :-1].astype(nbt.float32) / 16, table[:, -1].astype(nbt.int64)
    pixels -= pixels[HELD_OUT:].mean(axis=0)
    queries, answers = pixels[:HELD_OUT], digits[:HELD_OUT]
    images, labels = pixels[HELD_OUT:], digits[HELD_OUT:]
    weights = Tensor(random.normal(size=(64, DIMENSIONS)) / 8, nbt.float32, device=device, requires_grad=True)

    def report(stage: str, corpus: Tensor, remark: str = "") -> float:
        score = accuracy(embed(queries, weights), answers, corpus, labels)
        print(f"  {stage:18}{score:7.1%}   {remark}".rstrip(), flush=True)
        return score

    print(
        f"Handwritten digits (Alpaydin and Kaynak, UCI): {len(images):,} to learn from, {HELD_OUT} held out."
    )
    print(
        "The first run compiles its kernels, and later ones read them from disk.\n\nHeld-out accuracy",
        flush=True,
    )
    report("before training", embed(images, weights))
    start = time.perf_counter()
    loss = train(weights, images, labels)
    points = embed(images, weights)
    report("after training", points, f"{STEPS} steps in {time.perf_counter() - start:.1f} s, loss {loss:.3f}")
    packed = nbt.quant.quantize(points, "int8")
    return report(
        "quantized to int8", packed.dequantize(), f"{packed.nbytes:,} bytes, from {points.nbytes:,}"
    )
