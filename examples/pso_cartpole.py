"""Balance CartPole with particle swarm optimization: 15 particles, each the 8 weights of a softmax policy."""

import evoctl

run = evoctl.train("CartPole-v0", optimizer="pso", controller="softmax", population=15, stop_at=195)
print(f"Iterations: {run.generations}. Mean test return: {run.mean_return:.1f}")

evoctl.export(run, name="cartpole")
print("The C and Python exports sample the same actions:", evoctl.verify(run, name="cartpole").ok)
