import numpy as np

import evoctl as ev


def compute_volts(
    encoder_error, encoder_rate, encoder_integral, kp=ev.Tunable(20, range=(0, 100)), last=ev.Memory(range=(-10, 10))
):
    volts = 0.1 * last + 10 * np.tanh((kp * encoder_error - encoder_rate + 30 * encoder_integral) / 10)
    return {"volts": volts, "last": volts}
