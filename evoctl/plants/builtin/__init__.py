"""The built-in plants. They use the same API as a user's plant."""

from evoctl.plants.builtin import double_pendulum, poles, quadrotor, rigs
from evoctl.plants.plant import Plant

PLANTS: dict[str, type[Plant]] = {
    "furuta": rigs.Furuta,
    "balancer": rigs.Balancer,
    "servo": rigs.Servo,
    "tclab": rigs.TCLab,
    "quadrotor": quadrotor.Quadrotor,
    "dfki-pendubot": double_pendulum.Pendubot,
    "dfki-acrobot": double_pendulum.Acrobot,
    "pole1": poles.OnePole,
    "pole1-no-velocity": poles.OnePoleNoVelocity,
    "pole2": poles.TwoPoles,
    "pole2-no-velocity": poles.TwoPolesNoVelocity,
}
