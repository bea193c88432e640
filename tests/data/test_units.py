import math

import pytest

from evoctl.data.units import get_column_conversion
from evoctl.errors import InputError


def convert_last_column(read_text_log, header, expected_unit):
    """Return the value 1 of the last column of `header` in `expected_unit`, and the notes."""
    log = read_text_log(f"{header};u\n" + "1;" * (header.count(";") + 1) + "1\n")
    return get_column_conversion(log, header.count(";"), "signal", expected_unit).apply(1.0), log.notes


@pytest.mark.parametrize(
    ("headers", "expected_unit", "expected"),
    [
        ("speed_rad_s|speed_radps|speed_rad_per_sec|speedRadS|SPEED_RAD_S|speed {rad/s}", "rpm", 30 / math.pi),
        ("speed rad/s|speed in rad/s|speed <rad/s>|speed (rad s^-1)|w [rad/sec]|w (rad·s⁻¹)", "rpm", 30 / math.pi),
        ("speed_rpm|speedRPM|speed/rpm|speed.rpm|speed-rpm|rpm|n (1/min)", "rad/s", math.pi / 30),
        ("temp_f|tempF|temp_degF|temp_deg_f|temp °F|temp (Deg F)|T (℉)|T (ºF)", "degC", -155 / 9),
        ("temp_c|temp (°C)", "K", 274.15),
        ("U/mV|supply_mv|supplyMV|supply_mV|millivolts", "V", 1e-3),
        ("accel_g|a (g)", "m/s^2", 9.80665),
        ("accel_mm_s2|a (mm/s²)", "m/s^2", 1e-3),
        ("mass_g", "kg", 1e-3),
        ("torque_mNm|torque (N*mm)|torque_n_mm", "N*m", 1e-3),
        ("power (mW)|power_mw", "W", 1e-3),
        ("power (MW)", "W", 1e6),
        ("speed_ms|speed_m_s", "km/h", 3.6),
        ("flow_l_min", "mL/s", 1000 / 60),
    ],
)
def test_unit_in_header_or_name_is_converted_with_note(read_text_log, headers, expected_unit, expected):
    for header in headers.split("|"):
        value, notes = convert_last_column(read_text_log, header, expected_unit)
        assert value == pytest.approx(expected), header
        assert notes[0].startswith("Converted column 1")


@pytest.mark.parametrize(
    ("headers", "expected_unit"),
    [
        ("speed_x|speed_left|motor_a|speed_min|speed_2|speed_rpm|w|speed (RPM)", "rpm"),
        ("temp_a|temp_in|temp_1|f|temp_a;temp_b;temp_c|temp_e;temp_f", "degC"),
        ("temp_b;temp_c", "K"),
        ("level (furlongs)", "Furlongs"),
        ("speed (rpm)|speed_rpm", ""),
    ],
)
def test_label_or_equal_unit_is_not_converted(read_text_log, headers, expected_unit):
    for header in headers.split("|"):
        assert convert_last_column(read_text_log, header, expected_unit) == (1, []), header


@pytest.mark.parametrize(
    "header", ["speed (furlongs)", "speed [V]", "speed_mps", "speed_ticks", "speed_counts_s", "speed_steps_per_loop"]
)
def test_inconvertible_unit_is_rejected(read_text_log, header):
    with pytest.raises(InputError, match="cannot be converted to 'rpm'"):
        convert_last_column(read_text_log, header, "rpm")
