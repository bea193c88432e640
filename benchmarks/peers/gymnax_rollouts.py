"""Rollouts in gymnax's environments, fully compiled, with controllers of the same shape and activation as evoctl's.

They call `step_env`, which skips the reset that `step` computes on every call. Steps after termination are counted.
"""

from peers.fused import softsign  # first, because it sets XLA's flags

# isort: split

import gymnax
import jax

# The hidden unit count, and the function that maps the network's output to an action.
CASES = {
    ("CartPole-v1", "linear"): (0, lambda y: (y > 0).astype(int)),
    ("Pendulum-v1", "mlp:16"): (16, lambda y: 2 * softsign(y)),
    ("Acrobot-v1", "mlp:16"): (16, lambda y: (y > -0.5).astype(int) + (y > 0.5)),
}


def compute_sum(w, inputs):
    """Return one neuron's weighted sum. XLA runs this unrolled form faster than a batch of tiny matrix products."""
    return sum((w[index] * x for index, x in enumerate(inputs)), w[len(inputs)])


def compile_batch(task, spec, population, episode_count):
    """Return a compiled function that evaluates one population and returns the step count."""
    hidden_count, decode_action = CASES[task, spec]
    env, params = gymnax.make(task)
    (input_count,) = env.observation_space(params).shape
    horizon = params.max_steps_in_episode

    def run_episode(layers, key):
        def step(carry, _):
            observation, state, active, total = carry
            features = [softsign(compute_sum(unit, observation)) for unit in layers[0]] or observation
            observation, state, reward, done, _ = env.step_env(
                key, state, decode_action(compute_sum(layers[1], features)), params
            )
            return (observation, state, active & ~done, total + active * reward), None

        return jax.lax.scan(step, (*env.reset_env(key, params), True, 0.0), None, horizon)[0][3]

    key = jax.random.key(0)
    shapes = [(hidden_count, input_count + 1), ((hidden_count or input_count) + 1,)]
    layers = [0.5 * jax.random.normal(key, (*shape, population)) for shape in shapes]
    keys = jax.random.split(key, episode_count)
    compiled = jax.jit(jax.vmap(jax.vmap(run_episode, (-1, None)), (None, 0))).lower(layers, keys).compile()

    def run_batch():
        compiled(layers, keys).block_until_ready()
        return population * episode_count * horizon

    return run_batch
