import numpy as np
import pytest

from evoctl.linear.closed_loop import StateSpace
from evoctl.linear.transfer_functions import TransferMatrices


@pytest.mark.parametrize("order", [0, 1, 6, 56, 70])
@pytest.mark.parametrize("kind", ["random", "slow", "shift", "integrators"])
def test_response_matches_direct_solution(kind, order):
    generator = np.random.default_rng(order)
    a, b, c, d = (generator.normal(size=shape) for shape in [(order, order), (order, 2), (3, order), (3, 2)])
    a = {
        "random": a / np.sqrt(order + 1),
        "slow": np.eye(order) + 1e-4 * a,
        "shift": np.eye(order, k=-1),
        "integrators": np.diag(np.arange(order) < 3) + 1e-3 * np.eye(order, k=1),
    }[kind]
    angles = np.geomspace(1e-5, np.pi, 20)
    z = (1 + 1e-7) * np.exp(1j * angles)[:, None, None]
    expected = c @ np.linalg.solve(z * np.eye(order) - a, b) + d
    scales = 10 ** generator.uniform(-4, 4, order)  # as between the counts of an integer controller's states
    system = StateSpace(
        *(matrix[None] for matrix in (a * scales / scales[:, None], b / scales[:, None], c * scales, d))
    )
    with np.errstate(all="ignore"):
        responses, denominators = TransferMatrices(system, 1 + 1e-7).evaluate(np.array([0]), angles[None])
    np.testing.assert_allclose(responses[:, :, 0].transpose(2, 0, 1), expected, rtol=1e-4)
    phases = denominators[0] / np.linalg.slogdet(np.eye(order) - a / z).sign
    np.testing.assert_allclose(np.angle(phases / phases[0]), 0, atol=1e-4)
