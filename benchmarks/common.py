"""Command-line parsing, child processes and tables for the benchmark scripts.

Import only the standard library at module level: scripts set thread counts before NumPy loads, and a child process
inherits its parent's peak memory.
"""

import argparse
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
EXAMPLE_DIRECTORY = BENCHMARK_DIRECTORY.parent / "examples"
# Replaces the Box2D and MuJoCo tasks under --smoke.
SUBSTITUTE_TASK = f"{BENCHMARK_DIRECTORY / 'common.py'}:make_substitute_environment"


def make_substitute_environment():
    """Return a short Pendulum-v1. evoctl steps it in Python, because it is not loaded by its Gymnasium id."""
    import gymnasium

    return gymnasium.make("Pendulum-v1", max_episode_steps=10)


def create_parser(description, **defaults):
    """Return a parser with `--smoke`. `defaults` are the workload sizes that have no flag."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--smoke", action="store_true", help="run at a tiny size; the figures are not meaningful")
    parser.set_defaults(**defaults)
    return parser


def parse_options(parser, **smoke_defaults):
    """Return the parsed command line. With `--smoke`, `smoke_defaults` replace the defaults of `parser`."""
    if parser.parse_args().smoke:
        parser.set_defaults(**smoke_defaults)
    return parser.parse_args()


def check_peer(peer_name, *module_names):
    """Return whether all of `module_names` are installed. If not, print that `peer_name` is skipped."""
    missing = [name for name in module_names if importlib.util.find_spec(name) is None]
    if missing:
        print(f"\nSkipped {peer_name} (not installed: {', '.join(missing)})\n", flush=True)
    return not missing


@contextmanager
def create_temporary_directory():
    """Yield the Path of a new directory, and delete it on exit."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def get_peak_bytes(usage):
    """Return the peak resident memory in `usage`, a `resource.struct_rusage`."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class ProcessResult(NamedTuple):
    stdout: str
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int


def run_python(*arguments, allow_failed_check=False, **popen_options):
    """Run this interpreter with `arguments`, and return its ProcessResult. Exit if the process fails. Unix only.

    With `allow_failed_check`, accept exit status 1 from a process that printed a result.
    """
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, **popen_options) as process:
            stdout = process.stdout.read()
            _, wait_status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start_time
        exit_status = os.waitstatus_to_exitcode(wait_status)
        if exit_status and not (allow_failed_check and exit_status == 1 and stdout):
            stderr.seek(0)
            raise SystemExit(f"{shlex.join(command)} exited with status {exit_status}:\n{stdout}{stderr.read()}")
    return ProcessResult(stdout, wall_seconds, usage.ru_utime + usage.ru_stime, get_peak_bytes(usage))


def run_train_command(task, run_directory, *flags, **popen_options):
    """Run `evoctl train --json`, and return its ProcessResult. A missed target is a result, not an error."""
    arguments = ["-m", "evoctl", "train", task, "--out", run_directory, "--json", *flags]
    return run_python(*arguments, allow_failed_check=True, **popen_options)


def print_row(*cells):
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles, label_count=1):
    """Print the header of a Markdown table. The first `label_count` columns are left-aligned."""
    print_row(*titles)
    print(f"|{'---|' * label_count}{'--:|' * (len(titles) - label_count)}")
