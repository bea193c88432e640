"""How many wrong exports the replay of `verify` catches by itself: no checksum, self-test or closed loop.

    python benchmarks/mutations.py [--smoke | --quick] [--seed N]

A mutant is an export with one numeric constant changed. It changes behaviour if an oracle finds a status or an action
that differs from the unedited export's. The oracle shares no input generator with the replay and uses no reference
program. Exits 1 if the replay catches under 95% of the mutants that change behaviour.
"""

import argparse
import os
import re
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each mutant runs in a forked process

import numpy as np
from numpy.typing import NDArray

from evoctl.codegen.c import render_c_header
from evoctl.codegen.python import render_python_module
from evoctl.controllers.architecture import build_architecture, quantize_architecture
from evoctl.controllers.controller import Controller
from evoctl.errors import EvoctlError
from evoctl.tasks.loading import load_task
from evoctl.verification.differential_test import DifferentialTest
from evoctl.verification.targets import HostTarget, InspectablePythonTarget, PythonTarget, VerificationResult
from evoctl.verification.toolchain import Compiler

STORED_RUNS = Path(__file__).parents[1] / "tests/stored_runs/0.1.0"
PRECISIONS = ("float32", "int16", "int8")
REQUIRED_RATE = 0.95
CPU_LIMIT_SECONDS = 60  # for one mutant, which may never return

NUMBER = re.compile(r"(?<![\w.])(0x[0-9A-Fa-f]+|\d+\.?\d*(?:e[-+]?\d+)?)")
C_TABLE = re.compile(r"IN_FLASH_ = \{.*?\}", re.DOTALL)
PYTHON_TABLE = re.compile(r'^(\w+) = _table\(\s*"(\w)",(.*?)\)', re.DOTALL | re.MULTILINE)


class Size(NamedTuple):
    mutant_counts: dict[str, int]  # by language, for each controller
    oracle_shapes: dict[str, tuple[int, int]]  # by language: sequences, and steps in each
    name_pattern: str = ""  # selects controllers


SIZES = {
    "full": Size({"c": 45, "python": 12}, {"c": (256, 4000), "python": (64, 800)}),
    "quick": Size({"c": 3}, {"c": (64, 400)}, "^(?!mlp_tanh|random_pid_int)"),
    "smoke": Size({"c": 3, "python": 3}, {"c": (16, 50), "python": (16, 50)}, "^pid_float32$"),
}


class Outcome(IntEnum):
    """Also the exit status of a mutant's process."""

    CAUGHT = 10
    MISSED = 11
    EQUIVALENT = 12  # the oracle finds no change
    INVALID = 13  # it does not compile, raises, crashes or hangs, which no replay could overlook


class Site(NamedTuple):
    start: int
    end: int
    is_weight: bool
    dtype: str | None = None  # of a value that a Python module stores as hexadecimal bytes


class MismatchError(Exception):
    pass


class FirstFailure(VerificationResult):
    """Stops the replay at its first finding."""

    def fail(self, problem: str) -> None:
        raise MismatchError(problem)


def load_controllers(generator: np.random.Generator) -> Iterator[tuple[str, Controller]]:
    """Yield a trained controller of each family and precision, and random PIDs as this version builds them."""
    for precision in PRECISIONS:
        for directory in sorted(STORED_RUNS.glob(f"*_{precision}")):
            yield directory.name, Controller.load(directory / "controller.json")
        architecture = quantize_architecture(build_architecture("pid", load_task("servo").contract), precision)
        yield f"random_pid_{precision}", architecture.create_controller(architecture.space.sample(generator, 1)[0])


def find_sites(text: str, language: str) -> list[Site]:
    """Return every numeric constant of `text` that is outside comments, directives and the self-test."""

    def blank(pattern: str, source: str) -> str:
        return re.sub(pattern, lambda match: " " * len(match[0]), source, flags=re.DOTALL)

    # The oracle only steps, so it cannot classify a mutant of `reset_from`.
    text = blank(r"(?m)^static inline \w+ \w+_reset_from.*?^}|^    def reset_from.*?\n\n", text)
    if language == "c":
        code = blank(r"/\*.*?\*/|#[^\n]*(?:(?<=\\)\n[^\n]*)*", text[: text.index("/* Known answers")])
        tables = [range(*table.span()) for table in C_TABLE.finditer(code)]
        return [Site(*match.span(), any(match.start() in table for table in tables)) for match in NUMBER.finditer(code)]
    code = blank(r"#[^\n]*", text[: text.index("def self_test")])
    sites = [Site(*match.span(), False) for match in NUMBER.finditer(blank(r'"[^"\n]*"', code))]
    for table in PYTHON_TABLE.finditer(code):
        digits = re.compile(rf"[0-9a-f]{{{2 * np.dtype(table[2]).itemsize}}}")
        is_weight = table[1].startswith("_")
        sites += [Site(*value.span(), is_weight, table[2]) for value in digits.finditer(code, *table.span(3))]
    return sites


def mutate_number(value: float, generator: np.random.Generator) -> float:
    if isinstance(value, int):
        choices = [value + 1, value - 1, value * 2, value // 2]
    else:
        choices = [value * 2, value / 2, value * 1.01, value * 0.99] if value else [0.01, 1.0]
    return generator.choice([choice for choice in choices if choice != value]).item()


def mutate_text(text: str, site: Site, generator: np.random.Generator) -> str:
    old = text[site.start : site.end]
    if site.dtype:
        value = mutate_number(np.frombuffer(bytes.fromhex(old), site.dtype).item(), generator)
        with np.errstate(over="ignore"):
            new = np.array(value).astype(site.dtype).tobytes().hex()
    else:
        is_integer = old.isdigit() or old.startswith("0x")
        new = repr(mutate_number(int(old, 0) if is_integer else float(old), generator))
    return f"{text[: site.start]}{' ' if new.startswith('-') else ''}{new}{text[site.end :]}"


def choose_sites(sites: list[Site], count: int, generator: np.random.Generator) -> Iterator[Site]:
    """Yield a third of `count` from the weights, which are many and easy, and the rest from the other constants."""
    for index in range(count):
        candidates = [site for site in sites if site.is_weight == (index % 3 == 2)] or sites
        yield candidates[generator.integers(len(candidates))]


def draw_oracle_inputs(
    controller: Controller, shape: tuple[int, int], generator: np.random.Generator
) -> NDArray[np.float32]:
    """Return readings by sequence, step and input: noise, random walks, sines, held values and ramps, with faults."""
    sequence_count, step_count = shape
    low, high = np.array([(signal.low, signal.high) for signal in controller.contract.inputs]).T
    sequences = []
    for index in range(sequence_count):
        noise = generator.normal(size=(step_count, len(low)))
        time_scale = step_count ** generator.uniform(0.2, 1)
        steps = np.arange(step_count)
        waveform = (
            noise,
            noise.cumsum(axis=0) / time_scale**0.5,
            np.sin(np.outer(steps / time_scale, generator.uniform(1, 6, len(low))) + noise[0]),
            noise[(steps // time_scale).astype(int)],
        )[index % 4]
        # Half stay near the usual range. The others have any magnitude, for each input separately.
        exponents = generator.uniform(-8, 2) if index % 8 < 4 else generator.uniform(-16, 26, len(low))
        readings = (low + high) / 2 + (high - low) / 2 * waveform * 2.0**exponents
        if index % 16 in (2, 3, 10):
            # A moving set-point, tracked with a small error: a derivative term then cancels a growing integral.
            ramp = np.sign(noise[0, 0]) * (steps[:, None] / step_count) ** 2 * 2 ** generator.uniform(0, 9)
            readings = (low + high) / 2 + (high - low) / 2 * (ramp + noise[1] * 2 ** generator.uniform(-6, -1))
        if index % 16 == 12:
            readings = noise * 10 ** generator.uniform(-45, 38, (step_count, 1))
        faults = generator.random(readings.shape) < 0.002 * (index % 3)
        readings[faults] = generator.choice([np.nan, np.inf, -np.inf, 3e38, -3e38, 0], faults.sum())
        sequences.append(readings)
    with np.errstate(over="ignore"):
        return np.array(sequences, np.float32)


def generate_responses(target: Any, path: Path, controller: Controller, inputs: NDArray[np.float32]) -> Iterator[Any]:
    """Yield the statuses and actions of an export on `inputs`, in pieces, so that a comparison can stop early."""
    interfaces = {False: inputs} | ({True: controller.to_core_inputs(inputs)} if controller.quantized else {})
    for fixed, sequences in interfaces.items():
        if isinstance(target, HostTarget):
            batch = target.clone(len(sequences), fixed=fixed)
            batch.reset()
            for rows in sequences.swapaxes(0, 1):
                yield batch.step_all(rows).tobytes(), batch.statuses.tobytes()
        else:
            module = PythonTarget(path, fixed=fixed)
            for rows in sequences:
                module.reset()
                yield repr([module.step(row) for row in rows])


def load_export(path: Path, controller: Controller) -> tuple[Any, Any]:
    """Return the target in units, and the one in counts if `controller` has one."""
    if path.suffix == ".h":
        target = HostTarget(path, controller, Compiler.from_command_line("cc -O0 -w -pipe"))
        return target, controller.quantized and target.clone(fixed=True)
    load = partial(InspectablePythonTarget, path, controller)
    return load(), controller.quantized and load(fixed=True)


def classify_mutant(path: Path, replay: DifferentialTest, inputs: NDArray[np.float32], expected: list[Any]) -> Outcome:
    try:
        target, fixed = load_export(path, replay.controller)
        responses = generate_responses(target, path, replay.controller, inputs)
        if all(actual == original for actual, original in zip(responses, expected, strict=True)):
            return Outcome.EQUIVALENT
        replay.run(target, FirstFailure(path.suffix, path.name), fixed)
    except MismatchError:
        return Outcome.CAUGHT
    except EvoctlError:
        return Outcome.INVALID
    return Outcome.MISSED


def run_isolated(classify: Callable[[], Outcome]) -> Outcome:
    """Return the result of `classify` from a child process, because a changed index can corrupt memory."""
    if (pid := os.fork()) == 0:
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_LIMIT_SECONDS)
        os.close(2)  # the C library reports a corrupted stack there
        status = 1
        try:
            status = classify()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return Outcome.INVALID if status < 0 else Outcome(status)


def run_mutants(
    replay: DifferentialTest, language: str, size: Size, generator: np.random.Generator
) -> Counter[Outcome]:
    """Return how many mutants of one export had each outcome, and print those that were missed."""
    controller = replay.controller
    write, suffix = (render_c_header, ".h") if language == "c" else (render_python_module, ".py")
    text = write(controller, "controller")
    inputs = draw_oracle_inputs(controller, size.oracle_shapes[language], generator)
    outcomes: Counter[Outcome] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "controller").with_suffix(suffix)
        path.write_text(text, encoding="utf-8")
        target, fixed = load_export(path, controller)
        replay.run(target, FirstFailure(language, path.name), fixed)  # the unedited export must pass
        expected = list(generate_responses(target, path, controller, inputs))
        for site in choose_sites(find_sites(text, language), size.mutant_counts[language], generator):
            mutant = mutate_text(text, site, generator)
            path.write_text(mutant, encoding="utf-8")
            outcome = run_isolated(partial(classify_mutant, path, replay, inputs, expected))
            outcomes[outcome] += 1
            if outcome is Outcome.MISSED:
                line = mutant.splitlines()[text.count("\n", 0, site.start)].strip()
                print(f"missed, where {text[site.start : site.end]} was: {line}", file=sys.stderr)
    return outcomes


def print_row(label: str, outcomes: Counter[Outcome]) -> None:
    print(f"| {label} | {' | '.join(str(outcomes[outcome]) for outcome in Outcome)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", dest="size", action="store_const", const="smoke", default="full")
    parser.add_argument("--quick", dest="size", action="store_const", const="quick")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    size = SIZES[arguments.size]
    generator = np.random.default_rng(arguments.seed)
    totals: dict[str, Counter[Outcome]] = {}
    print(f"| Export | {' | '.join(outcome.name.capitalize() for outcome in Outcome)} |\n|---|--:|--:|--:|--:|")
    for name, controller in load_controllers(generator):
        if re.search(size.name_pattern, name):
            replay = DifferentialTest(controller, None)
            for language in size.mutant_counts:
                outcomes = run_mutants(replay, language, size, generator)
                print_row(f"{name}, {language}", outcomes)
                totals.setdefault(f"All {controller.precision}, {language}", Counter()).update(outcomes)
    for label, outcomes in sorted(totals.items()):
        print_row(label, outcomes)
    total = sum(totals.values(), Counter())
    changed = total[Outcome.CAUGHT] + total[Outcome.MISSED]
    rate = total[Outcome.CAUGHT] / changed
    print(f"\nCaught {total[Outcome.CAUGHT]} of {changed} mutants that change behaviour: {rate:.1%}")
    sys.exit(rate < REQUIRED_RATE)


if __name__ == "__main__":
    main()
