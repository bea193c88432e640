"""Weights with a physical meaning: the gains of a PID, and the tunable constants of a user's control law."""

from dataclasses import dataclass

from evoctl.controllers.controller import Controller
from evoctl.controllers.families.pid import get_bias, get_bias_table_name, iterate_loops
from evoctl.controllers.families.registry import PID
from evoctl.controllers.spec import is_custom_spec


@dataclass(frozen=True)
class NamedParameter:
    value: float
    unit: str = ""


def get_named_parameters(controller: Controller) -> dict[str, NamedParameter]:
    """Return the parameters of `controller` by name. A network has none."""
    if controller.spec == PID.name:
        return _get_pid_parameters(controller)
    if is_custom_spec(controller.spec):
        return {name: NamedParameter(float(values[0])) for name, values in controller.get_real_tables().items()}
    return {}


def _get_pid_parameters(controller: Controller) -> dict[str, NamedParameter]:
    """Return each loop's parallel gains, those of Kp, Ti and Td that are finite, and each bias that is not zero."""
    contract = controller.contract
    tables = controller.get_real_tables()
    time_unit = "s" if contract.period else "step"
    parameters: dict[str, NamedParameter] = {}
    for loop in iterate_loops(contract):
        input = contract.inputs[loop.input_index]
        output = contract.outputs[loop.output_index]
        numerator, denominator = map(_format_unit, (output.unit, input.unit))
        kp, ki, kd = (float(tables[loop.get_table_name(gain)][0]) for gain in ("kp", "ki", "kd"))
        gains = {
            "kp": NamedParameter(kp, f"{numerator}/{denominator}"),
            "ki": NamedParameter(ki, f"{numerator}/({denominator}*{time_unit})"),
            "kd": NamedParameter(kd, f"{numerator}*{time_unit}/{denominator}"),
        }
        if kp:
            gains["Kp"] = gains["kp"]
            if ki:
                gains["Ti"] = NamedParameter(kp / ki, time_unit)
            gains["Td"] = NamedParameter(kd / kp, time_unit)
        parameters |= {f"{name} from {input.name} to {output.name}": gain for name, gain in gains.items()}
    for index, output in enumerate(contract.outputs):
        tuned_bias = tables.get(get_bias_table_name(index))
        if bias := get_bias(contract, index) if tuned_bias is None else float(tuned_bias[0]):
            parameters[f"bias of {output.name}"] = NamedParameter(bias, output.unit)
    return parameters


def _format_unit(unit: str) -> str:
    return f"({unit})" if "/" in unit or "*" in unit else unit or "1"
