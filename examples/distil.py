"""Distill a controller: fit a small network to its log, then fine-tune that network in simulation.

    python examples/distil.py

The teacher here is a network with 64 hidden neurons. Only its log is used, so it could be an MPC or a human operator.
"""

import tempfile
from pathlib import Path

import evoctl

TASK = "Pendulum-v1"

teacher = evoctl.train(TASK, controller="mlp:64+mirror", generations=200)
with tempfile.TemporaryDirectory() as directory:
    log_path = Path(directory, "teacher.csv")
    evoctl.evaluate(teacher, episodes=30, seed=1000, log=log_path)
    student = evoctl.fit(log_path, task=TASK, controller="mlp:6")
# In closed loop, the fitted network reaches states that are not in the log. Fine-tuning covers those states.
fine_tuned = evoctl.train(TASK, start_from=student, generations=200)

for name, run in {"teacher": teacher, "student": student, "fine-tuned": fine_tuned}.items():
    print(f"{name:11}{run.weights:5} weights, return {evoctl.evaluate(run).mean_return:7.1f}")
