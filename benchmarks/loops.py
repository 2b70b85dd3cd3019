"""Loops, batches and Jacobians, each compiled whole by `nbt.fuse` and by `jax.jit`."""

import numpy as np

from benchmarks.workloads import program, workload


def scan_of(transforms):
    return getattr(transforms, "lax", transforms).scan


def logsumexp_of(transforms):
    return (transforms.nn if hasattr(transforms, "lax") else transforms).logsumexp


@workload
def epidemic_gradient(normal, random):
    """An SIR model, through 2,000 midpoint steps."""

    def make(xp, transforms):
        def misfit(rates, cases):
            def flow(state):
                infections, recoveries = rates[0] * state[0] * state[1], rates[1] * state[1]
                return xp.stack([-infections, infections - recoveries])

            def day(state, observed):
                state = state + 0.05 * flow(state + 0.025 * flow(state))
                return state, (state[1] - observed) ** 2

            return scan_of(transforms)(day, xp.asarray([0.99, 0.01], dtype=rates.dtype), cases)[1].sum()

        return transforms.grad(misfit)

    return [np.float32([0.4, 0.1]), abs(normal(2000)) / 9], program(make, "jax")


@workload
def tracking_gradient(normal, random):
    """A Kalman filter's likelihood for 1,000 noisy positions in space, by its transition matrix."""

    def make(xp, transforms):
        def surprise(drift, positions):
            unit = xp.eye(3, dtype=drift.dtype)

            def update(belief, position):
                centre, covariance = drift @ belief[0], drift @ belief[1] @ drift.T + unit / 4
                precision, error = xp.linalg.inv(covariance + unit), position - centre
                gain = covariance @ precision
                term = error @ precision @ error - xp.linalg.slogdet(precision)[1]
                return (centre + gain @ error, (unit - gain) @ covariance), term

            return scan_of(transforms)(update, (positions[0], unit), positions)[1].sum()

        return transforms.grad(surprise)

    return [normal(3, 3) / 3, normal(1000, 3)], program(make, "jax")


@workload
def hidden_states_gradient(normal, random):
    """The forward algorithm of a hidden Markov model, for 16 states and 1,000 observations."""

    def make(xp, transforms):
        logsumexp = logsumexp_of(transforms)

        def evidence(transitions, likelihoods):
            def advance(scores, likelihood):
                return likelihood + logsumexp(transitions + scores[:, None], 0), None

            return logsumexp(scan_of(transforms)(advance, likelihoods[0], likelihoods[1:])[0])

        return transforms.grad(evidence)

    return [normal(16, 16), normal(1000, 16)], program(make, "jax")


@workload
def diffusion_gradient(normal, random):
    """Heat on a plate of 160 x 160 cells for 150 steps, by its conductivity."""

    def make(xp, transforms):
        def warmth(conductivity, heat):
            def spread(heat, _):
                edged = xp.pad(heat, 1)
                around = edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:]
                return heat + conductivity * (around / 4 - heat), None

            return xp.square(scan_of(transforms)(spread, heat, length=150)[0]).sum()

        return transforms.grad(warmth)

    return [abs(normal(160, 160)) / 9, normal(160, 160)], program(make, "jax")


@workload
def example_gradients(normal, random):
    """Of a small network's first layer, for each of 1,000 examples."""

    def make(xp, transforms):
        def error(weights, readout, features):
            return xp.logaddexp(0.0, xp.tanh(weights @ features) @ readout)

        return transforms.vmap(transforms.grad(error), (None, None, 0))

    return [normal(48, 20) / 4, normal(48), normal(1000, 20)], program(make, "jax")


@workload
def chain_hessian(normal, random):
    """Of the energy of 80 masses joined by stiffening springs."""

    def make(xp, transforms):
        def energy(places):
            stretch = places[1:] - places[:-1]
            return (stretch**2 / 2 + stretch**4 / 4).sum()

        return transforms.hessian(energy)

    return [normal(80)], program(make, "jax")
