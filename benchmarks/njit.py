"""Loops as Numba's users write them, each beside the fastest way that we found to write it in JAX.

A row returns the two functions and their float64 inputs. The gradient is with respect to the first input. The
last four rows follow the definitions of GradBench's tasks (github.com/gradbench/gradbench).
"""

import importlib
import math

import numpy as np
import scipy.spatial

ROWS = {}


def row(build):
    ROWS[build.__name__] = build
    return build


def jax_modules():
    jax = importlib.import_module("jax")
    return jax, jax.numpy


@row
def pair_potential(random):
    """Lennard-Jones energy over a neighbour list, with a cutoff."""

    def loops(points, neighbours):
        total = 0.0
        for pair in range(len(neighbours)):
            p, q = neighbours[pair, 0], neighbours[pair, 1]
            dx, dy, dz = points[p, 0] - points[q, 0], points[p, 1] - points[q, 1], points[p, 2] - points[q, 2]
            r2 = dx * dx + dy * dy + dz * dz
            if r2 < 6.0:
                attraction = 1.0 / (r2 * r2 * r2)
                total += attraction * (attraction - 1.0)
        return 4.0 * total

    def in_jax(points, neighbours):
        r2 = ((points[neighbours[:, 0]] - points[neighbours[:, 1]]) ** 2).sum(1)
        return 4.0 * jax_modules()[1].where(r2 < 6.0, r2**-3 * (r2**-3 - 1.0), 0.0).sum()

    points = 1.1 * np.argwhere(np.ones((20, 20, 20))) + random.normal(0, 0.05, (8000, 3))
    return loops, in_jax, [points, scipy.spatial.KDTree(points).query_pairs(2.8, output_type="ndarray")]


@row
def soft_time_warping(random):
    """The smoothed cost of aligning two series of 300 values."""

    def loops(s, t):
        table = np.full((len(s) + 1, len(t) + 1), 1e9)
        table[0, 0] = 0.0
        for i in range(1, len(s) + 1):
            for j in range(1, len(t) + 1):
                a, b, c = table[i - 1, j - 1], table[i - 1, j], table[i, j - 1]
                low = min(a, b, c)
                smooth = low - math.log(math.exp(low - a) + math.exp(low - b) + math.exp(low - c))
                table[i, j] = smooth + (s[i - 1] - t[j - 1]) ** 2
        return table[len(s), len(t)]

    def in_jax(s, t):
        jax, jnp = jax_modules()

        def next_row(last, value):
            def next_cell(c, given):
                cell = given[2] - jax.nn.logsumexp(-jnp.array([given[0], given[1], c]))
                return cell, cell

            cells = jax.lax.scan(next_cell, 1e9, (last[:-1], last[1:], (value - t) ** 2))[1]
            return jnp.append(1e9, cells), None

        return jax.lax.scan(next_row, jnp.append(0.0, jnp.full(len(t), 1e9)), s)[0][-1]

    return loops, in_jax, [*random.normal(size=(2, 300))]


@row
def implicit_heat(random):
    """200 backward Euler steps on 1,000 cells, each by the Thomas algorithm."""

    def loops(alpha, initial):
        heat, factors = initial.copy(), np.empty(len(alpha))
        for _ in range(200):
            factor = carried = 0.0
            for i in range(len(alpha)):
                diagonal = 1.0 + alpha[i] * (2.0 - factor)
                factor, carried = alpha[i] / diagonal, (heat[i] + alpha[i] * carried) / diagonal
                factors[i], heat[i] = factor, carried
            for i in range(len(alpha) - 1, 0, -1):
                heat[i - 1] += factors[i - 1] * heat[i]
        return (heat**2).sum()

    def in_jax(alpha, initial):
        jax, _ = jax_modules()
        below, above = -alpha.at[0].set(0), -alpha.at[-1].set(0)

        def step(heat, _):
            return jax.lax.linalg.tridiagonal_solve(below, 1 + 2 * alpha, above, heat), None

        return (jax.lax.scan(step, initial[:, None], length=200)[0] ** 2).sum()

    return loops, in_jax, [random.random(1000), random.normal(size=1000)]


@row
def membrane(random):
    """200 leapfrog steps of a wave on 128 x 128 points, with respect to the squared wave speeds."""

    def loops(c2, initial):
        before, now = initial.copy(), initial.copy()
        rows, columns = now.shape
        for _ in range(200):
            for y in range(1, rows - 1):
                for x in range(1, columns - 1):
                    neighbours = now[y - 1, x] + now[y + 1, x] + now[y, x - 1] + now[y, x + 1]
                    before[y, x] = 2.0 * now[y, x] + c2[y, x] * (neighbours - 4.0 * now[y, x]) - before[y, x]
            before, now = now, before
        return np.sum(now**2)

    def in_jax(c2, initial):
        jax, jnp = jax_modules()

        def step(pair, _):
            before, now = pair
            neighbours = now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:]
            return (now, 2 * now + c2 * jnp.pad(neighbours - 4 * now[1:-1, 1:-1], 1) - before), None

        return (jax.lax.scan(step, (initial, initial), length=200)[0][1] ** 2).sum()

    return loops, in_jax, [random.uniform(0.1, 0.2, (128, 128)), random.normal(size=(128, 128))]


@row
def catchments(random):
    """A bucket that overflows into a linear store, for 8 rivers and 10,000 days."""

    def loops(parameters, rain, gauged):
        error = 0.0
        for river in range(len(parameters)):
            capacity, evaporation, release = parameters[river]
            bucket = store = 0.0
            for day in range(rain.shape[1]):
                bucket += rain[river, day]
                if bucket > capacity:
                    store, bucket = store + bucket - capacity, capacity
                bucket -= evaporation * bucket
                error += (release * store - gauged[river, day]) ** 2
                store *= 1.0 - release
        return error

    def in_jax(parameters, rain, gauged):
        jax, jnp = jax_modules()
        capacity, evaporation, release = parameters.T

        def one_day(levels, today):
            kept = jnp.minimum(levels[0] + today[0], capacity)
            store = levels[1] + levels[0] + today[0] - kept
            return (kept * (1 - evaporation), store * (1 - release)), (release * store - today[1]) ** 2

        return jax.lax.scan(one_day, (0 * capacity, 0 * capacity), (rain.T, gauged.T))[1].sum()

    parameters = random.uniform(0.5, 1.5, (8, 3)) * [5, 0.1, 0.3]
    return loops, in_jax, [parameters, random.exponential(size=(8, 10_000)), random.random((8, 10_000))]


@row
def gmm(random):
    """The log posterior of 25 Gaussians in 20 dimensions, at 1,000 points.

    Each row of `components` has a log weight, a mean, and a triangular factor of the precision matrix: the
    logarithms of its diagonal, and then its other entries by columns.
    """

    def loops(components, points):
        count, d = len(components), points.shape[1]
        diagonals, terms = np.exp(components[:, 1 + d : 1 + 2 * d]), np.empty(count)
        offsets = components[:, 0] + components[:, 1 + d : 1 + 2 * d].sum(axis=1)
        centred, scaled, total = np.empty(d), np.empty(d), 0.0
        for point in points:
            for k in range(count):
                for i in range(d):
                    centred[i] = point[i] - components[k, 1 + i]
                    scaled[i] = diagonals[k, i] * centred[i]
                at, square = 1 + 2 * d, 0.0
                for i in range(d):
                    for j in range(i + 1, d):
                        scaled[j] += components[k, at] * centred[i]
                        at += 1
                    square += scaled[i] ** 2
                terms[k] = offsets[k] - 0.5 * square
            largest = terms.max()
            total += largest + math.log(np.exp(terms - largest).sum())
        prior = -0.5 * ((diagonals**2).sum() + (components[:, 1 + 2 * d :] ** 2).sum())
        return total - len(points) * math.log(np.exp(components[:, 0]).sum()) + prior

    def in_jax(components, points):
        jax, jnp = jax_modules()
        d = points.shape[1]
        weights, means, logs, lower = jnp.split(components, [1, 1 + d, 1 + 2 * d], 1)
        factors = (jnp.exp(logs)[:, None] * jnp.eye(d)).at[:, *np.triu_indices(d, 1)].set(lower)
        squares = (((points - means[:, None]) @ factors) ** 2).sum(2)
        likelihood = jax.nn.logsumexp(weights + logs.sum(1, keepdims=True) - squares / 2, 0).sum()
        return likelihood - len(points) * jax.nn.logsumexp(weights) - (factors**2).sum() / 2

    return loops, in_jax, [random.normal(0, 0.3, (25, 1 + 40 + 190)), random.normal(size=(1000, 20))]


@row
def lstm(random):
    """Two layers with diagonal weights, which predict 1,024 characters of 14 bits each.

    The rows of the weights are each layer's four gates and their biases, then the input's and the output's.
    """

    def loops(weights, initial, text):
        state, (length, bits) = initial.copy(), text.shape
        loss, signal = 0.0, np.empty(bits)
        for t in range(length - 1):
            for i in range(bits):
                signal[i] = text[t, i] * weights[-3, i]
            for layer in range(len(state)):
                w = weights[8 * layer : 8 * layer + 8]
                for i in range(bits):
                    x, h = signal[i], state[layer, 0, i]
                    forget_gate = 1.0 / (1.0 + math.exp(-(x * w[0, i] + w[4, i])))
                    input_gate = 1.0 / (1.0 + math.exp(-(h * w[1, i] + w[5, i])))
                    output_gate = 1.0 / (1.0 + math.exp(-(x * w[2, i] + w[6, i])))
                    cell = state[layer, 1, i] * forget_gate + input_gate * math.tanh(h * w[3, i] + w[7, i])
                    signal[i] = state[layer, 0, i] = output_gate * math.tanh(cell)
                    state[layer, 1, i] = cell
            scores = signal * weights[-2] + weights[-1]
            loss -= (text[t + 1] * (scores - math.log(np.exp(scores).sum() + 2.0))).sum()
        return loss / ((length - 1) * bits)

    def in_jax(weights, initial, text):
        jax, jnp = jax_modules()

        def step(state, character):
            x, layers = character * weights[-3], []
            for (h, cell), w in zip(state, weights[:-3].reshape(len(state), 8, -1), strict=True):
                gates = [jax.nn.sigmoid(v * w[k] + w[k + 4]) for k, v in enumerate((x, h, x))]
                forget_gate, input_gate, output_gate = gates
                cell = cell * forget_gate + input_gate * jnp.tanh(h * w[3] + w[7])
                layers.append((x := output_gate * jnp.tanh(cell), cell))
            return layers, x

        scores = jax.lax.scan(step, [(h, c) for h, c in initial], text[:-1])[1] * weights[-2] + weights[-1]
        return -(text[1:] * (scores - jnp.log(jnp.exp(scores).sum(1, keepdims=True) + 2))).mean()

    return (
        loops,
        in_jax,
        [random.random((19, 14)), random.random((2, 2, 14)), random.integers(0, 2, (1024, 14)) * 1.0],
    )


@row
def ode(random):
    """100 Runge-Kutta steps of y[0]' = x[0] and y[i]' = x[i] y[i - 1], in 1,000 variables."""

    def loops(x):
        n, h = len(x), 2.0 / 100
        y, trial, slopes = np.zeros(n), np.empty(n), np.zeros((5, n))
        for _ in range(100):
            for stage in range(4):
                advance = 0.0 if stage == 0 else h if stage == 3 else h / 2
                for i in range(n):
                    trial[i] = y[i] + advance * slopes[stage, i]
                slopes[stage + 1, 0] = x[0]
                for i in range(1, n):
                    slopes[stage + 1, i] = x[i] * trial[i - 1]
            for i in range(n):
                y[i] += h / 6 * (slopes[1, i] + 2.0 * (slopes[2, i] + slopes[3, i]) + slopes[4, i])
        return y.sum()

    def in_jax(x):
        (jax, jnp), h = jax_modules(), 2.0 / 100

        def step(y, _):
            slopes = [0 * y]
            for advance in (0, h / 2, h / 2, h):
                slopes.append(x * jnp.append(1.0, (y + advance * slopes[-1])[:-1]))
            return y + h / 6 * (slopes[1] + 2 * (slopes[2] + slopes[3]) + slopes[4]), None

        return jax.lax.scan(step, 0 * x, length=100)[0].sum()

    return loops, in_jax, [random.uniform(0.5, 1.5, 1000)]


@row
def llsq(random):
    """The squared error of a polynomial with 128 coefficients against the sign function, at 16,384 points."""

    def loops(coefficients, times):
        total = 0.0
        for t in times:
            residual, power = np.sign(t), 1.0
            for c in coefficients:
                residual -= c * power
                power *= t
            total += residual**2
        return total / 2

    def in_jax(coefficients, times):
        jnp = jax_modules()[1]
        return ((jnp.sign(times) - jnp.polyval(coefficients[::-1], times, unroll=128)) ** 2).sum() / 2

    return loops, in_jax, [random.normal(size=128), np.linspace(-1, 1, 16_384)]
