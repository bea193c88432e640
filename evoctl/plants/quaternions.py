"""Unit quaternions (w, x, y, z) in the Hamilton convention. An attitude rotates body coordinates to world coordinates.

Each function accepts signals and numbers.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from evoctl.graph import Value, functions, maximum, minimum
from evoctl.graph.symbolic_array import create_array


def to_rotation_matrix(quaternion: Value) -> Value:
    """Return the 3 x 3 matrix that rotates as `quaternion` does. Its columns are the body's axes in the world."""
    w, x, y, z = quaternion
    x2, y2, z2 = (2 * element for element in (x, y, z))
    return create_array(
        [
            [1 - (y * y2 + z * z2), x * y2 - w * z2, x * z2 + w * y2],
            [x * y2 + w * z2, 1 - (x * x2 + z * z2), y * z2 - w * x2],
            [x * z2 - w * y2, y * z2 + w * x2, 1 - (x * x2 + y * y2)],
        ]
    )


def rotate_vector(quaternion: Value, vector: Value) -> Value:
    """Return `vector` rotated by `quaternion`: for an attitude, from body coordinates to world coordinates."""
    return to_rotation_matrix(quaternion) @ create_array(vector)


def multiply_quaternions(left: Value, right: Value) -> Value:
    """Return the Hamilton product, which rotates by `right` and then by `left`."""
    w, x, y, z = left
    return create_array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]]) @ create_array(right)


def conjugate_quaternion(quaternion: Value) -> Value:
    """Return the inverse rotation of the unit `quaternion`."""
    w, x, y, z = quaternion
    return create_array([w, -x, -y, -z])


def differentiate_quaternion(quaternion: Value, body_rates: Value) -> Value:
    """Return the time derivative of the attitude `quaternion`, for `body_rates` in rad/s about the body's axes."""
    return multiply_quaternions(quaternion, [0.0, *(0.5 * rate for rate in body_rates)])


def from_euler_angles(roll: Value, pitch: Value, yaw: Value) -> Value:
    """Return the attitude after rotations by `yaw` about z, `pitch` about the new y, and `roll` about the new x."""
    about_x = [np.cos(roll / 2), np.sin(roll / 2), 0.0, 0.0]
    about_y = [np.cos(pitch / 2), 0.0, np.sin(pitch / 2), 0.0]
    about_z = [np.cos(yaw / 2), 0.0, 0.0, np.sin(yaw / 2)]
    return multiply_quaternions(about_z, multiply_quaternions(about_y, about_x))


def to_euler_angles(quaternion: Value) -> Value:
    """Return the roll, pitch and yaw of `quaternion` in radians: the inverse of `from_euler_angles`."""
    matrix = to_rotation_matrix(quaternion)
    pitch = np.arctan2(-matrix[2, 0], np.hypot(matrix[2, 1], matrix[2, 2]))
    return create_array([np.arctan2(matrix[2, 1], matrix[2, 2]), pitch, np.arctan2(matrix[1, 0], matrix[0, 0])])


def normalize_quaternion(elements: Sequence[Value]) -> list[Value]:
    """Return the four `elements`, each a scalar or an array of episodes, divided by their norm."""
    w, x, y, z = elements
    scale = 1 / functions.sqrt(maximum(w * w + x * x + y * y + z * z, 1e-30))
    return [scale * element for element in elements]


def sample_rotation(levels: Sequence[Value], max_angle: Value) -> list[Value]:
    """Map three `levels`, uniform within +-1, to a quaternion that is uniform over the rotations up to `max_angle`.

    Levels of 0 give the identity.
    """
    angle_level, height, azimuth_level = levels
    # Under the Haar measure the axis is uniform on the sphere, and the angle's CDF is proportional to a - sin(a).
    max_angle = minimum(max_angle, math.pi)
    max_root = max_angle * functions.evaluate_polynomial(max_angle * max_angle, _fit_angle_polynomials()[0])
    # The limits tell interval analysis that this cube root is finite.
    cube_root = functions.exp(minimum(functions.log(maximum(abs(angle_level), 1e-30)), 0.0) * (1 / 3))
    root = max_root * functions.sign(angle_level) * cube_root
    half_angle = 0.5 * root * functions.evaluate_polynomial(root * root, _fit_angle_polynomials()[1])
    radius = functions.sqrt(maximum(1 - height * height, 0.0))
    axis = (radius * functions.cos(math.pi * azimuth_level), radius * functions.sin(math.pi * azimuth_level), height)
    return [functions.cos(half_angle), *(functions.sin(half_angle) * element for element in axis)]


@functools.cache
def _fit_angle_polynomials() -> tuple[list[float], list[float]]:
    """Return the coefficients of r / a in a**2, and of a / r in r**2, for r = cbrt(a - sin(a)) and a up to pi."""
    angles = np.linspace(0.01, math.pi, 64)
    roots = np.cbrt(angles - np.sin(angles))
    fit = np.polynomial.polynomial.polyfit
    return fit(angles**2, roots / angles, 4).tolist(), fit(roots**2, angles / roots, 8).tolist()
