"""The exports under real compilers, and with special characters in the contract's text."""

import ast
import shutil
import subprocess
from dataclasses import replace
from functools import partial

import pytest

from evoctl.codegen.c import render_c_header
from evoctl.codegen.names import check_export_name
from evoctl.codegen.python import render_python_module
from evoctl.contract import Feature, Input, Output
from evoctl.controllers.architecture import quantize_architecture, trace_architecture
from evoctl.controllers.families.custom import Memory, Tunable, trace_custom_law
from evoctl.controllers.spec import Spec
from evoctl.errors import InputError
from tests.support.targets import (
    STRICT,
    KernelTarget,
    build_c_target,
    build_python_target,
    make_contract,
    make_random_controller,
    record_actions,
    record_responses,
)

DISCRETE_OUTPUTS = [Output("gear", -1, 2, 0, discrete=True), Output("valve", 0, 1, 0, discrete=True)]
FEATURES = (Feature("sincos"), Feature("rate", smoothing=0.02), Feature("integral"))
CONTROLLERS = {
    "plain": ("linear", make_contract()),
    "deep": ("mlp:20,20+tanh+direct", make_contract(outputs=DISCRETE_OUTPUTS)),
    "memory": ("rnn:4+previous", make_contract(features=FEATURES)),
    "sampled": ("softmax", make_contract(outputs=DISCRETE_OUTPUTS)),
}
CALL_TEMPLATE = """
{{ {name}_state state; {name}_action act[{macro}_N_ACT]; const float obs[{macro}_N_OBS] = {{0.5f}};
  {name}_reset(&state); failures += (int){name}_step(&state, obs, act); }}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Return a directory with two source files, each of which uses every controller."""
    directory = tmp_path_factory.mktemp("project")
    for name, (spec, controller_contract) in CONTROLLERS.items():
        (directory / f"{name}.h").write_text(render_c_header(make_random_controller(spec, controller_contract), name))
    includes = "".join(f'#include "{name}.h"\n' for name in CONTROLLERS) * 2 + "int other(void);\n"
    body = "int failures = 0;" + "".join(CALL_TEMPLATE.format(name=name, macro=name.upper()) for name in CONTROLLERS)
    (directory / "main.c").write_text(f"{includes}int main(void) {{ {body} return failures + other(); }}\n")
    (directory / "other.c").write_text(f"{includes}int other(void) {{ {body} return failures; }}\n")
    return directory


def run_tool(project, command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command.split()[0]} is not installed")
    return subprocess.run(command.split(), cwd=project, capture_output=True, text=True)


@pytest.mark.parametrize(
    "compiler", ["gcc -std=c99 -O2", "g++ -x c++ -std=c++11", "clang -std=c99", "clang++ -x c++ -std=c++11 -O2"]
)
def test_several_headers_compile_in_two_source_files_without_warnings(project, compiler, tmp_path):
    process = run_tool(project, f"{compiler} {STRICT} -Wshadow main.c other.c -o {tmp_path}/program")
    assert process.stderr == ""
    assert subprocess.run(tmp_path / "program").returncode == 0


def test_header_has_no_undefined_symbols_or_mutable_globals(project, tmp_path):
    assert run_tool(project, f"gcc -std=c99 -ffreestanding -c other.c -o {tmp_path}/other.o").returncode == 0
    symbol_types = {line.split()[-2] for line in run_tool(project, f"nm {tmp_path}/other.o").stdout.splitlines()}
    assert symbol_types <= set("tTrs")


@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only", "-funsafe-math-optimizations"])
def test_fast_math_flags_are_rejected(project, flag):
    assert "fast-math options change the results" in run_tool(project, f"gcc {flag} -fsyntax-only main.c").stderr


@pytest.mark.parametrize("target", ["", "--target=thumbv7em-none-eabihf -ffreestanding"])
@pytest.mark.parametrize(
    "flag",
    [
        "-funsafe-math-optimizations",
        "-fno-honor-nans",
        "-fno-honor-infinities",
        "-freciprocal-math",
        "-fno-signed-zeros",
    ],
)
def test_clang_fast_math_flags_without_macro_are_rejected(project, flag, target, tmp_path):
    (tmp_path / "one.c").write_text(
        '#include "plain.h"\nint step(plain_state *s, float *x) { return plain_step(s, x, x + 3); }'
    )
    process = run_tool(project, f"clang -Os -w {flag} {target} -I. -c {tmp_path}/one.c -o {tmp_path}/one.o")
    assert process.returncode and "fast-math options change the results" in process.stderr


def test_module_imports_only_micropython_builtins():
    tree = ast.parse(render_python_module(make_random_controller(*CONTROLLERS["sampled"]), "sampled"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {node.module for node in imports} == {"array", "binascii"}


@pytest.mark.parametrize("name", ["", "9lives", "a-b", "a b", "../x", "int", "class", "main", "math", "_x", "é", "x\n"])
def test_invalid_export_name_is_rejected(name):
    with pytest.raises(InputError):
        check_export_name(name)


SPECIAL_STRINGS = [
    "*/ boom /*",
    '"""\nraise SystemExit\n"""',
    "ends in \\",
    "??/",
    "*\\\n/",
    "\r\x00\u2028\u202e",
    "{{ 7*7 }}",
]


def test_law_parameter_may_share_name_with_export_helper(tmp_path):
    def law(x0, is_finite=Tunable(1, range=(0, 2)), quantize=Tunable(0.5, range=(0, 1)), random=Memory(range=(-2, 2))):  # noqa: B008
        return {"action": is_finite * x0 + quantize + random, "random": x0}

    architecture = quantize_architecture(
        trace_architecture(partial(trace_custom_law, law), Spec("law"), make_contract(1)), "int16"
    )
    controller = architecture.create_controller(architecture.space.start)
    assert not controller.is_stochastic
    for target in (build_c_target(controller, tmp_path), build_python_target(controller, tmp_path)):
        assert record_actions(target, [[1.25], [-1]])[:, 0] == pytest.approx([1.75, 0.75], abs=1e-3)


def test_user_text_is_escaped(tmp_path):
    names = [*SPECIAL_STRINGS, "int", "lambda", "state", "obs", "°C", "1", "tested"]
    inputs = tuple(Input(name, -1.0, 3.0, unit=name, description=name) for name in names)
    output = Output("".join(SPECIAL_STRINGS), -1.0, 1.0, 0.0, unit="*/", description="\\")
    controller = make_random_controller("linear", replace(make_contract(outputs=[output]), inputs=inputs))
    controller = replace(
        controller, spec=SPECIAL_STRINGS[0], provenance={"task": SPECIAL_STRINGS[1], "seed": SPECIAL_STRINGS[0]}
    )
    rows = [range(len(names))]
    expected = record_responses(KernelTarget(controller), rows)
    assert record_responses(build_c_target(controller, tmp_path, f"cc -std=c99 {STRICT}"), rows) == expected
    assert record_responses(build_python_target(controller, tmp_path), rows) == expected
    assert "°C" in (tmp_path / "tested.h").read_text()
