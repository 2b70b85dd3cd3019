"""Fit NIST's nonlinear regression problems with our Jacobians: `python tools/check_nist.py DIRECTORY`.

The directory holds the `.dat` files of the Statistical Reference Datasets. Their models are run as Python.
Each fit starts from the second starting point, and the digits that match the certified values are printed.
"""

import re
import sys
from pathlib import Path

import numpy as np
import scipy.optimize

import nbtensor as nbt

NAMES = {"exp": nbt.exp, "log": nbt.log, "sin": nbt.sin, "cos": nbt.cos, "arctan": nbt.atan, "pi": nbt.pi}


def digits(found: np.ndarray, certified: np.ndarray) -> float:
    """Return the number of correct digits in the worst entry, up to the eleven that NIST certifies."""
    return float(-np.log10(max(np.abs(found / certified - 1).max(), 1e-11)))


def fit(text: str) -> tuple[float, float]:
    """Fit one problem, and return the correct digits of its parameters and of their standard deviations."""
    left, right = re.findall(r"^\s+(y|log\[y\])\s*=(.*?)\+\s+e\s*$", text, re.M | re.S)[0]
    residual = f"{right} - {left}".replace("[", "(").replace("]", ")")
    model = compile(" ".join(residual.split()), "model", "eval")
    _, start, certified, deviations = np.loadtxt(re.findall(r"^\s*b\d+ =(.*)", text, re.M)).T
    header, *rows = text.rpartition("Data:")[2].splitlines()
    data = dict(zip(header.split(), np.loadtxt(rows).T, strict=True))

    def residuals(b: nbt.Tensor) -> nbt.Tensor:
        return eval(model, {"__builtins__": {}}, NAMES | data | {f"b{k + 1}": b[k] for k in range(len(b))})

    tolerances = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
    result = scipy.optimize.least_squares(
        residuals, start, nbt.jacobian(residuals), x_scale="jac", max_nfev=10_000, **tolerances
    )
    variance = 2 * result.cost / (len(result.fun) - len(start))
    standard_errors = np.linalg.norm(np.linalg.inv(np.linalg.qr(result.jac, "r")), axis=1) * np.sqrt(variance)
    return digits(result.x, certified), digits(standard_errors, deviations)


def main() -> None:
    print(f"{'problem':10} parameters deviations")
    for path in sorted(Path(sys.argv[1]).glob("*.dat")):
        parameters, deviations = fit(path.read_text())
        print(f"{path.stem:10} {parameters:10.1f} {deviations:10.1f}")


if __name__ == "__main__":
    main()
