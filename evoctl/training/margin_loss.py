"""The loss of a candidate whose stability margins are below the defaults. It adds to that of the stress episodes."""

from collections.abc import Collection

import numpy as np

from evoctl.arrays import Floats
from evoctl.errors import InputError
from evoctl.graph import Program
from evoctl.linear.margins import MarginEvaluator
from evoctl.plants.requirements import MARGIN_METRICS
from evoctl.plants.simulation import Simulation

# A little beyond 30 degrees, 3 dB and 2.0. An unstable plant seldom permits that peak sensitivity.
_PHASE_MARGIN_DEG = 31.0
_GAIN_MARGIN_DB = 3.1
_STABLE_PEAK_SENSITIVITY = 1.96
_MARGIN_LOSS = 0.5  # times the logarithm of the worst ratio
MAX_RATIO = 4.0  # also of an unstable loop


class MarginRatios:
    """Computes the worst ratio of a default margin to a candidate's, which is above 1 if the margin is too small."""

    def __init__(self, simulation: Simulation, written_metrics: Collection[str] = ()) -> None:
        """Ignore the margins in `written_metrics`, whose defaults the table [requirements] replaces."""
        self._metrics = set(MARGIN_METRICS).difference(written_metrics)
        self._simulation = simulation
        self._evaluators: dict[int, tuple[Program, MarginEvaluator | None]] = {}  # by the id of the Program

    def compute(self, program: Program, weights: Floats) -> Floats:
        """Return the ratio for each row of `weights`, or zeros if the plant has no margins."""
        if id(program) not in self._evaluators:
            self._evaluators[id(program)] = program, self._create_evaluator(program)
        if (evaluator := self._evaluators[id(program)][1]) is None:
            return np.zeros(len(weights))
        margins = evaluator.evaluate(weights)
        with np.errstate(divide="ignore"):
            ratios = {
                "phase_margin": _PHASE_MARGIN_DEG / margins.phase_margin_deg,
                "gain_margin": _GAIN_MARGIN_DB / margins.gain_margin_db,
                "peak_sensitivity": np.zeros(len(weights))
                if evaluator.is_open_loop_unstable
                else margins.peak_sensitivity / _STABLE_PEAK_SENSITIVITY,
            }
        worst_ratios: Floats = np.max([ratios[metric] for metric in self._metrics], axis=0)
        return np.minimum(worst_ratios, MAX_RATIO)

    def _create_evaluator(self, program: Program) -> MarginEvaluator | None:
        if not self._metrics:
            return None
        try:
            return MarginEvaluator(self._simulation, program)
        except InputError:  # switched actuators, or no operating point
            return None


def compute_margin_losses(ratios: Floats) -> Floats:
    losses: Floats = _MARGIN_LOSS * np.log(np.maximum(ratios, 1))
    return losses
