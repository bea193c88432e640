import numpy as np
import pytest

from evoctl.errors import InputError
from evoctl.optimizers import SearchSpace


def test_reflect_mirrors_at_each_bound():
    space = SearchSpace(np.zeros(3), 1, low=[-1, 0, 0], high=[1, np.inf, 0])
    points = np.array([[0.25, 7, 0], [1.5, -7, 2], [-3.5, -0.5, -2], [5.25, 0, 0]])
    assert space.reflect(points).tolist() == [[0.25, 7, 0], [0.5, 7, 0], [0.5, 0.5, 0], [0.75, 0, 0]]


def test_sample_covers_default_spread_within_bounds():
    space = SearchSpace(np.array([1.0, 0.0]), [0.5, 2], low=-1, high=np.inf)
    points = space.sample(np.random.default_rng(0), 2000)
    np.testing.assert_allclose([points.min(axis=0), points.max(axis=0)], [[0, -1], [2, 4]], atol=0.02)


@pytest.mark.parametrize(
    ("create_space", "message"),
    [
        (lambda: SearchSpace.from_start([]), "one or more weights"),
        (lambda: SearchSpace.from_start([np.nan]), "must be finite"),
        (lambda: SearchSpace.from_start([0, 0], [1, 1, 1]), "one number, or 2"),
        (lambda: SearchSpace.from_start([0], 0), "above zero"),
        (lambda: SearchSpace(np.array([2.0]), 1, -1, 1), "between"),
        (lambda: SearchSpace.box(2, 0, np.inf), "finite bounds"),
        (lambda: SearchSpace.box(2, [0, 0, 0], 1), "of that size"),
    ],
)
def test_invalid_space_is_rejected(create_space, message):
    with pytest.raises(InputError, match=message):
        create_space()
