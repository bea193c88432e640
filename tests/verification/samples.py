"""Seeded random controllers of each family and precision."""

import itertools
from typing import NamedTuple

import numpy as np

from evoctl.contract import Contract, Feature, Input, Output
from evoctl.controllers.architecture import build_architecture, quantize_architecture

INPUTS = (
    Input("angle", -np.pi, np.pi, odd=True, features=(Feature("wrap"), Feature("rate", 10.0, 0.02))),
    Input("error", -0.01, 0.01, odd=True, features=(Feature("integral", 0.01),)),
    Input("volts", 200.0, 260.0),
)
CONTINUOUS = Contract(INPUTS, (Output("u", -2.0, 2.0, 0.0, odd=True), Output("v", -0.1, 0.1, 0.0, odd=True)), 0.01)
DISCRETE = Contract(INPUTS, (Output("gear", -1, 2, 0, discrete=True), Output("on", 0, 1, 0, discrete=True)), 0.01)

SPECS = {
    "linear+nobias+mirror+previous": CONTINUOUS,
    "mlp:9,3+tanh": DISCRETE,
    "rnn:3+direct": CONTINUOUS,
    "rbf:4": CONTINUOUS,
    "tree:3": DISCRETE,
    "pid": CONTINUOUS,
}


class Sample(NamedTuple):
    """The parameters of one seeded random controller."""

    spec: str
    contract: Contract
    precision: str
    seed: int

    def __str__(self):
        return f"{self.spec}-{self.precision}"

    def create_controller(self):
        architecture = quantize_architecture(build_architecture(self.spec, self.contract), self.precision)
        return architecture.create_controller(architecture.space.sample(np.random.default_rng(self.seed), 1)[0])


SAMPLES = [
    Sample(spec, SPECS[spec], precision, seed)
    for seed, (spec, precision) in enumerate(itertools.product(SPECS, ["float32", "int16", "int8"]))
] + [Sample("softmax", DISCRETE, "float32", 0)]  # softmax has no integer form
