"""Measure flash, RAM and the worst-case step on emulated chips, for evoctl at each precision and for emlearn.

    sudo apt install gcc-arm-none-eabi libnewlib-arm-none-eabi gcc-riscv64-unknown-elf gcc-avr avr-libc libsimavr-dev
    pip install ".[chips]" emlearn setuptools    # emlearn imports distutils, which setuptools provides
    python benchmarks/footprint.py

The tables hold counts, which do not depend on machine load. Both libraries are linked and measured by the code of
`evoctl verify --chip`. evoctl's figures include input guards, scaling and limits; emlearn's cover only the network.
"""

import itertools
from importlib.metadata import version

import numpy as np
from common import (
    check_peer,
    create_parser,
    create_temporary_directory,
    parse_options,
    print_header,
    print_row,
    run_python,
)

import evoctl as ev
from evoctl.verification.chips import CHIPS
from evoctl.verification.targets import ChipTarget, VerificationResult
from evoctl.verification.toolchain import build_firmware, find_cross_compiler

# Limits with gcc: bytes of flash, and instructions in the worst-case step (cycles on the ATmega).
TARGETS = {
    ("float32", "cortex-m4f"): (780, 600),
    ("int16", "cortex-m0"): (600, 900),
    ("int8", "rv32imc"): (600, 900),
    ("int16", "atmega328p"): (1200, 9000),
}
M4F = CHIPS["cortex-m4f"]
M4F_OPTIMIZING_COMPILER = f"{M4F.gcc} -O3"
# emlearn requires libm, which Debian's RISC-V compiler lacks.
PEER_LIBRARIES = {"cortex-m4f": ["-lm", "-lc_nano"], "cortex-m0": ["-lm", "-lc_nano"], "atmega328p": ["-lc"]}
ACTIVATIONS = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}

PEER_HARNESS = """
#define HARNESS_DATA __attribute__((section(".harness_data")))
HARNESS_DATA char state_buffer[0];
HARNESS_DATA float obs_buffer[N_IN], act_buffer[N_OUT];

int step_entry(void *state, const float *obs, float *act) { return net_regress(obs, N_IN, act, N_OUT); }
"""
# Exercises the peer's build and measurement under --smoke when emlearn is not installed.
STUB_NETWORK = """
static int net_regress(const float *inputs, int input_count, float *outputs, int output_count) {
    for (int index = 0; index < output_count; index++) outputs[index] = inputs[index];
    return 0;
}
"""


class Chain(ev.Plant):
    """Four masses joined by springs, with a force at each end: a task with eight inputs and two outputs."""

    dt = 0.02
    duration = 2.0

    x0, x1, x2, x3, v0, v1, v2, v3 = (ev.State(range=(-1, 1)) for _ in range(8))
    y0, y1, y2, y3, w0, w1, w2, w3 = (ev.Sensor(range=(-2, 2)) for _ in range(8))
    left, right = (ev.Actuator(range=(-5, 5)) for _ in range(2))

    def dynamics(self):
        a, b, c = self.x1 - self.x0, self.x2 - self.x1, self.x3 - self.x2
        velocities = {"x0": self.v0, "x1": self.v1, "x2": self.v2, "x3": self.v3}
        return velocities | {"v0": a + self.left, "v1": b - a, "v2": c - b, "v3": self.right - c}

    def measure(self):
        positions = {"y0": self.x0, "y1": self.x1, "y2": self.x2, "y3": self.x3}
        return positions | {"w0": self.v0, "w1": self.v1, "w2": self.v2, "w3": self.v3}

    def cost(self):
        return self.x0**2 + self.x1**2 + self.x2**2 + self.x3**2


def measure_export(run, chip, cc):
    """Return the Result on `chip` of the C export in the directory of `run`. Raise EvoctlError if it fails."""
    *_, result = ev.verify(run, dir=run.run, chip=chip.name, cc=cc).results
    if not result.ok:
        raise ev.EvoctlError(result.problem)
    return result


def measure_c_network(source, flags, inputs, expected_outputs, chip, cc):
    """Return the Result of `source`, which defines `net_regress`, on `chip`. Check it on each row of `inputs`."""
    flags = ["-fhosted", *flags, f"-DN_IN={inputs.shape[1]}", f"-DN_OUT={expected_outputs.shape[1]}"]
    compiler = find_cross_compiler(chip, cc)
    firmware = build_firmware(
        source + PEER_HARNESS, chip, compiler, "Compiling the peer", flags, PEER_LIBRARIES[chip.name]
    )
    target = ChipTarget(chip, firmware)
    np.testing.assert_allclose([target.step(row)[1] for row in inputs], expected_outputs, atol=1e-3)
    result = VerificationResult("c", "peer")
    target.record_costs(result)
    return result


def measure_emlearn(layer_sizes, activation, chip, cc):
    """Return the Result of an emlearn network, with random weights and inputs of a trained network's magnitude."""
    import emlearn
    from emlearn.net import c_generate_net_loadable

    generator = np.random.default_rng(0)
    weights = [generator.normal(0, shape[0] ** -0.5, shape) for shape in itertools.pairwise(layer_sizes)]
    biases = [generator.normal(0, 0.5, size) for size in layer_sizes[1:]]
    inputs = generator.uniform(-2, 2, (200, layer_sizes[0])).astype(np.float32)
    hidden = inputs
    for matrix, bias in zip(weights[:-1], biases[:-1], strict=True):
        hidden = ACTIVATIONS[activation](hidden @ matrix + bias)
    # emlearn's only code generator for regressors: its "inline" and fixed-point ones support only classifiers.
    source = c_generate_net_loadable([activation] * (len(layer_sizes) - 2) + ["identity"], weights, biases, "net")
    return measure_c_network(source, [f"-I{emlearn.includedir}"], inputs, hidden @ weights[-1] + biases[-1], chip, cc)


def measure_stub(layer_sizes, activation, chip, cc):
    """Return the Result of STUB_NETWORK, which copies its inputs and ignores `activation`."""
    inputs = np.eye(layer_sizes[0], dtype=np.float32)
    return measure_c_network(STUB_NETWORK, [], inputs, inputs[:, : layer_sizes[-1]], chip, cc)


def get_footprint(measure_function, *arguments):
    """Return flash bytes, RAM bytes and the worst-case step, or None if the firmware does not fit the chip."""
    try:
        result = measure_function(*arguments)
    except ev.EvoctlError as error:
        if "does not fit" in str(error):
            return None
        raise
    return result.flash_bytes, result.ram_bytes, result.max_cycles or result.max_instructions


def format_footprint(footprint):
    return " / ".join(f"{number:,}" for number in footprint) if footprint else "does not fit"


def benchmark_network(task, layer_sizes, generations, directory, peers, options):
    """Print the table of one network. Return its runs by precision, and its gcc footprints by precision and chip."""
    spec = "mlp:" + ",".join(map(str, layer_sizes[1:-1]))
    chips = [CHIPS[name] for name in options.chip_names]

    def print_footprints(label, footprints):
        cells = (format_footprint(footprints[chip.name]) if chip.name in footprints else "" for chip in chips)
        print_row(label, *cells)

    def measure_run(run, chip, cc=None):
        return get_footprint(measure_export, run, chip, cc)

    print("\nFlash bytes / RAM bytes with stack / instructions in the worst step (cycles on the ATmega)\n")
    print_header("-".join(map(str, layer_sizes)), *options.chip_names)
    runs = {}
    gcc_footprints = {}
    for precision in options.precisions:
        settings = {"precision": precision, "generations": generations, "max_steps": options.max_steps}
        run = runs[precision] = ev.train(task, controller=spec, out=directory / precision, **settings)
        ev.export(run, "c", dir=run.run)
        gcc_footprints[precision] = {chip.name: measure_run(run, chip, chip.gcc) for chip in chips}
        print_footprints(f"evoctl {precision}, gcc", gcc_footprints[precision])
        zig_footprints = {chip.name: measure_run(run, chip) for chip in chips if chip.zig_flags}
        print_footprints(f"evoctl {precision}, zig", zig_footprints)
    for (peer_name, measure_function), activation in itertools.product(peers.items(), ACTIVATIONS):
        footprints = {
            chip.name: get_footprint(measure_function, layer_sizes, activation, chip, chip.gcc)
            for chip in chips
            if chip.name in PEER_LIBRARIES
        }
        print_footprints(f"{peer_name} {activation}, gcc", footprints)
    print_footprints("evoctl float32, gcc -O3", {M4F.name: measure_run(runs["float32"], M4F, M4F_OPTIMIZING_COMPILER)})
    for peer_name, measure_function in peers.items():
        footprint = get_footprint(measure_function, layer_sizes, "relu", M4F, M4F_OPTIMIZING_COMPILER)
        print_footprints(f"{peer_name} relu, gcc -O3", {M4F.name: footprint})
    return runs, gcc_footprints


def print_targets(runs, gcc_footprints, options):
    """Print the Pendulum-v1 measurements with their TARGETS."""
    print("\nmlp:16 on Pendulum-v1 with gcc, and the target in parentheses\n")
    print_header("Precision, chip", "Flash bytes", "Worst step", f"Return on seeds 0-{options.episode_count - 1}")
    returns = {name: ev.evaluate(run, episodes=options.episode_count).mean_return for name, run in runs.items()}
    for (precision, chip_name), (max_flash_bytes, max_step_cost) in TARGETS.items():
        if precision in options.precisions and chip_name in options.chip_names:
            flash_bytes, _, step_cost = gcc_footprints[precision][chip_name]
            print_row(
                f"{precision}, {chip_name}",
                f"{flash_bytes:,} ({max_flash_bytes:,})",
                f"{step_cost:,} ({max_step_cost:,})",
                f"{returns[precision]:.1f} (-145)",
            )


def time_verify(run, chip_names):
    """Return the wall seconds of `evoctl verify` on `chip_names`. Earlier measurements have filled zig's cache."""
    ev.export(run, dir=run.run)
    chip_flags = [f"--chip={name}" for name in chip_names]
    return run_python("-m", "evoctl", "verify", run.run, "--dir", run.run, *chip_flags).wall_seconds


def main():
    parser = create_parser(
        __doc__,
        precisions=["float32", "int16", "int8"],
        chip_names=list(CHIPS),
        generations=None,
        max_steps=None,
        episode_count=1000,
    )
    options = parse_options(
        parser,
        precisions=["float32"],
        chip_names=[M4F.name, "atmega328p"],
        generations=1,
        max_steps=10,
        episode_count=2,
    )
    if check_peer("emlearn", "emlearn"):
        print(f"emlearn {version('emlearn')}")
        peers = {"emlearn": measure_emlearn}
    else:
        peers = {"stub": measure_stub} if options.smoke else {}
    gcc_versions = (find_cross_compiler(CHIPS[name], CHIPS[name].gcc).version for name in options.chip_names)
    print(find_cross_compiler(M4F).version, *dict.fromkeys(gcc_versions), sep="\n")
    chain_layer_sizes = (8, 2, 2, 2) if options.smoke else (8, 32, 32, 2)
    with create_temporary_directory() as directory:
        runs, gcc_footprints = benchmark_network(
            "Pendulum-v1", (3, 16, 1), options.generations, directory / "pendulum", peers, options
        )
        benchmark_network(Chain, chain_layer_sizes, options.generations or 20, directory / "chain", peers, options)
        print_targets(runs, gcc_footprints, options)
        zig_chip_names = [name for name in options.chip_names if CHIPS[name].zig_flags]
        times = [f"{name} {time_verify(run, zig_chip_names):.1f} s" for name, run in runs.items()]
    print(f"\nverify on {', '.join(zig_chip_names)}: {', '.join(times)}")


if __name__ == "__main__":
    main()
