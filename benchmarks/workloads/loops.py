"""Loops, batches and Jacobians, each compiled whole by `nbt.fuse` and by `jax.jit`."""

import numpy as np

from benchmarks.workloads.registry import compiled_workload, whole_program


def scan_of(transforms):
    return getattr(transforms, "lax", transforms).scan


def logsumexp_of(transforms):
    return (transforms.nn if hasattr(transforms, "lax") else transforms).logsumexp


@compiled_workload
def epidemic_gradient(normal, random):
    """An SIR model, through 2,000 midpoint steps."""

    def make(xp, transforms):
        def squared_error(rates, cases):
            def derivative(state):
                infections, recoveries = rates[0] * state[0] * state[1], rates[1] * state[1]
                return xp.stack([-infections, infections - recoveries])

            def step(state, observed):
                state = state + 0.05 * derivative(state + 0.025 * derivative(state))
                return state, (state[1] - observed) ** 2

            return scan_of(transforms)(step, xp.asarray([0.99, 0.01], dtype=rates.dtype), cases)[1].sum()

        return transforms.grad(squared_error)

    return [np.float32([0.4, 0.1]), abs(normal(2000)) / 9], whole_program(make, "jax")


@compiled_workload
def tracking_gradient(normal, random):
    """A Kalman filter's likelihood of 1,000 positions in space, with respect to its transition matrix."""

    def make(xp, transforms):
        def negative_log_likelihood(transition, positions):
            identity = xp.eye(3, dtype=transition.dtype)

            def update(estimate, position):
                mean, covariance = (
                    transition @ estimate[0],
                    transition @ estimate[1] @ transition.T + identity / 4,
                )
                precision, error = xp.linalg.inv(covariance + identity), position - mean
                gain = covariance @ precision
                term = error @ precision @ error - xp.linalg.slogdet(precision)[1]
                return (mean + gain @ error, (identity - gain) @ covariance), term

            return scan_of(transforms)(update, (positions[0], identity), positions)[1].sum()

        return transforms.grad(negative_log_likelihood)

    return [normal(3, 3) / 3, normal(1000, 3)], whole_program(make, "jax")


@compiled_workload
def hidden_states_gradient(normal, random):
    """The forward algorithm of a hidden Markov model, for 16 states and 1,000 observations."""

    def make(xp, transforms):
        logsumexp = logsumexp_of(transforms)

        def log_likelihood(transitions, likelihoods):
            def step(scores, likelihood):
                return likelihood + logsumexp(transitions + scores[:, None], 0), None

            return logsumexp(scan_of(transforms)(step, likelihoods[0], likelihoods[1:])[0])

        return transforms.grad(log_likelihood)

    return [normal(16, 16), normal(1000, 16)], whole_program(make, "jax")


@compiled_workload
def diffusion_gradient(normal, random):
    """Heat on a plate of 160 x 160 cells after 150 steps, with respect to the conductivity."""

    def make(xp, transforms):
        def squared_norm(conductivity, heat):
            def step(heat, _):
                padded = xp.pad(heat, 1)
                neighbours = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
                return heat + conductivity * (neighbours / 4 - heat), None

            return xp.square(scan_of(transforms)(step, heat, length=150)[0]).sum()

        return transforms.grad(squared_norm)

    return [abs(normal(160, 160)) / 9, normal(160, 160)], whole_program(make, "jax")


@compiled_workload
def example_gradients(normal, random):
    """The gradient of a small network's first layer, for each of 1,000 examples."""

    def make(xp, transforms):
        def loss(weights, readout, features):
            return xp.logaddexp(0.0, xp.tanh(weights @ features) @ readout)

        return transforms.vmap(transforms.grad(loss), (None, None, 0))

    return [normal(48, 20) / 4, normal(48), normal(1000, 20)], whole_program(make, "jax")


@compiled_workload
def chain_hessian(normal, random):
    """The Hessian of the energy of 80 masses joined by stiffening springs."""

    def make(xp, transforms):
        def energy(positions):
            stretch = positions[1:] - positions[:-1]
            return (stretch**2 / 2 + stretch**4 / 4).sum()

        return transforms.hessian(energy)

    return [normal(80)], whole_program(make, "jax")
