"""Targets that run a controller or a formula, for differential tests."""

import numpy as np

from evoctl.codegen.c import render_c_header
from evoctl.codegen.python import render_python_module
from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.compiler.kernel import BatchAxis
from evoctl.contract import Contract, Input, Output
from evoctl.controllers.architecture import build_architecture
from evoctl.graph import Tracer
from evoctl.rollouts.policy import PolicyBatch, compile_policy
from evoctl.verification.targets import HostTarget, PythonTarget
from evoctl.verification.toolchain import Compiler

STRICT = "-Wall -Wextra -Wpedantic -Wconversion -Wdouble-promotion -Werror"


def evaluate_compiled(formula, *columns):
    """Trace and compile `formula`, and return its result for each row of `columns`."""
    tracer = Tracer()
    tracer.add_output("y", [formula(*tracer.add_input("x", len(columns)))])
    rows = np.column_stack(columns)
    job = CpuJob(CpuKernel(tracer.build_program(), {"x": BatchAxis.EPISODE}), np.zeros((1, 0)), len(rows), {"x": rows})
    job.run(1)
    return job.get_output("y")[0, :, 0]


def make_contract(input_count=3, outputs=None, **input_fields):
    inputs = tuple(Input(f"x{index}", -2.0, 2.0, **input_fields) for index in range(input_count))
    return Contract(inputs, tuple(outputs or [Output("u", -1.0, 3.0, 0.0)]), 0.01)


def make_random_controller(spec, contract, seed=0):
    architecture = build_architecture(spec, contract)
    return architecture.create_controller(architecture.space.sample(np.random.default_rng(seed), 1)[0])


class KernelTarget:
    def __init__(self, controller, width=None):
        self._policies = PolicyBatch(compile_policy(controller.program, width), controller.weights)
        self.reset = self._policies.reset
        self.seed = self._policies.seed

    def step(self, observation):
        self._policies.observations[0] = observation
        self._policies.step()
        return int(self._policies.statuses[0]), self._policies.actions[0].tolist()


def build_c_target(controller, directory, compiler="cc"):
    (directory / "tested.h").write_text(render_c_header(controller, "tested"))
    return HostTarget(directory / "tested.h", controller, Compiler.from_command_line(compiler))


def build_python_target(controller, directory):
    (directory / "tested.py").write_text(render_python_module(controller, "tested"))
    return PythonTarget(directory / "tested.py")


def record_responses(target, rows):
    """Return the status and hexadecimal actions for each of `rows`, from a reset. All NaNs compare equal."""
    target.reset()
    steps = (target.step(row) for row in np.asarray(rows, np.float32))
    return [(status, [float(action).hex() for action in actions]) for status, actions in steps]


def record_actions(target, rows):
    target.reset()
    return np.array([target.step(row)[1] for row in np.asarray(rows, np.float32)])
