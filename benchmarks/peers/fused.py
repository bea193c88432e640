"""Rollouts with the plant and the controller fused by hand in JAX: the fastest peer found on a CPU.

The CartPole comparison favors JAX: it uses a small-angle series, and counts steps after termination. Weights have
shape (weight, candidate), and initial states have shape (state variable, episode, 1).
"""

import os
from functools import partial

os.environ.setdefault("XLA_FLAGS", "--xla_cpu_prefer_vector_width=512")

import jax
import jax.numpy as jnp
from jax import lax


def sincos(x):
    """Return sin(x) and cos(x) for x in [-pi, pi], by a half-angle series. Unlike XLA's own, it vectorizes."""
    h = 0.5 * x
    q = h * h
    s = h * (1 + q * (-1 / 6 + q * (1 / 120 + q * (-1 / 5040 + q * (1 / 362880 - q / 39916800)))))
    c = 1 + q * (-1 / 2 + q * (1 / 24 + q * (-1 / 720 + q * (1 / 40320 + q * (-1 / 3628800 + q / 479001600)))))
    return 2 * s * c, 1 - 2 * s * s


def simulate_cartpole(w, initial_states):
    """Return the mean return of each linear controller over 500 steps."""

    def step(carry, _):
        x, v, a, av, active, total = carry
        force = jnp.where(w[0] * x + w[1] * v + w[2] * a + w[3] * av + w[4] > 0, 10.0, -10.0)
        q = a * a
        sin, cos = a * (1 + q * (-1 / 6 + q / 120)), 1 + q * (-0.5 + q * (1 / 24 - q / 720))
        t = (force + 0.05 * av * av * sin) * (1 / 1.1)
        aa = (9.8 * sin - cos * t) / (0.5 * (4 / 3 - (0.1 / 1.1) * cos * cos))
        xa = t - (0.05 / 1.1) * aa * cos
        x, v, a, av = x + 0.02 * v, v + 0.02 * xa, a + 0.02 * av, av + 0.02 * aa
        upright = (jnp.abs(x) <= 2.4) & (jnp.abs(a) <= jnp.pi / 15)
        return (x, v, a, av, jnp.where(upright, active, 0.0), total + active), None

    zero = jnp.zeros((initial_states.shape[1], w.shape[1]))
    return lax.scan(step, (*(s + zero for s in initial_states), zero + 1, zero), None, 500, unroll=2)[0][5].mean(0)


def softsign(x):
    return x / (1 + jnp.abs(x))


def simulate_pendulum(w, initial_states, activation):
    """Return the mean return of each 3-16-1 network over 200 steps."""

    def step(carry, _):
        a, av, cost = carry
        sin, cos = sincos(a)
        y = w[80]
        for j in range(16):
            y = y + w[64 + j] * activation(w[j] * cos + w[16 + j] * sin + w[32 + j] * av + w[48 + j])
        u = 2 * activation(y)
        cost = cost + a * a + 0.1 * av * av + 0.001 * u * u
        av = jnp.clip(av + 0.75 * sin + 0.15 * u, -8, 8)
        a = a + 0.05 * av
        a = jnp.where(a > jnp.pi, a - 2 * jnp.pi, jnp.where(a < -jnp.pi, a + 2 * jnp.pi, a))
        return (a, av, cost), None

    zero = jnp.zeros((initial_states.shape[1], w.shape[1]))
    return -lax.scan(step, (*(s + zero for s in initial_states), zero), None, 200)[0][2].mean(0)


# The rollout function, its weight count, the bounds of its initial states, and its horizon.
CASES = {
    ("CartPole-v1", "linear"): (simulate_cartpole, 5, [0.05] * 4, 500),
    ("Pendulum-v1", "mlp:16"): (partial(simulate_pendulum, activation=softsign), 81, [jnp.pi, 1.0], 200),
    ("Pendulum-v1", "mlp:16+tanh"): (partial(simulate_pendulum, activation=jnp.tanh), 81, [jnp.pi, 1.0], 200),
}


def compile_batch(task, spec, population, episode_count):
    """Return a compiled function that evaluates one population and returns the step count."""
    rollout, weight_count, state_bounds, horizon = CASES[task, spec]
    key = jax.random.key(0)
    weights = 0.5 * jax.random.normal(key, (weight_count, population))
    unit_samples = jax.random.uniform(key, (len(state_bounds), episode_count, 1), minval=-1, maxval=1)
    initial_states = unit_samples * jnp.array(state_bounds)[:, None, None]
    compiled = jax.jit(rollout).lower(weights, initial_states).compile()

    def run_batch():
        compiled(weights, initial_states).block_until_ready()
        return population * episode_count * horizon

    return run_batch
