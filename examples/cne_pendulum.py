"""Swing up a pendulum with conventional neuroevolution: the best 20 of 100 networks are the next parents."""

import evoctl

for controller in "mlp:8", "rnn:4":
    run = evoctl.train("Pendulum-v1", optimizer="cne", controller=controller, population=100, stop_at=-155)
    print(f"{controller}: {run.generations} generations. Mean test return: {run.mean_return:.1f}")
