"""Real Ray nodes on this machine's loopback interface."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import evoctl
from evoctl.controllers.architecture import build_architecture
from evoctl.plants.builtin import PLANTS
from evoctl.plants.tracing import trace_episode
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes, ExecutionOptions
from evoctl.rollouts.distributed.ray import restrict_to_loopback
from evoctl.rollouts.distributed.worker import CompiledRunner, WorkItem, serialize_program
from evoctl.tasks.loading import load_task
from tests.support.fault_injection import TASK, FaultInjector, is_running, read_fingerprint, start_training, wait_until

NODE_OPTIONS = {"num_cpus": 1, "resources": {"TPU": 0}, "include_dashboard": False}
FAST_HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}


@pytest.fixture
def ray_directory(monkeypatch):
    """Provide a directory for Ray's logs and token. pytest's paths are too long for Unix socket names."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        monkeypatch.setenv("RAY_TMPDIR", directory)
        monkeypatch.setenv("HOME", directory)
        yield directory


@pytest.fixture
def cluster(ray_directory):
    cluster_utils = pytest.importorskip("ray.cluster_utils")
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with restrict_to_loopback():
        head = NODE_OPTIONS | {"_system_config": FAST_HEALTH_CHECKS, "no_monitor": True}
        nodes = cluster_utils.Cluster(initialize_head=True, head_node_args=head, enable_token_auth=False)
        try:
            yield nodes
        finally:
            nodes.shutdown()
            signal.signal(signal.SIGTERM, sigterm_handler)


def wait_for_result(training):
    output, errors = training.communicate(timeout=240)
    assert training.returncode == 0, errors
    return json.loads(output), errors


@pytest.mark.slow
def test_replacement_node_needs_no_user_files(workdir, cluster):
    assert cluster.address.startswith("127.0.0.1:")
    injector = FaultInjector(workdir)
    removed_node = cluster.add_node(**NODE_OPTIONS)
    arguments = (TASK, "--controller", "linear", "--generations", 8, "--population", 12, "--episodes", 4)
    with start_training(*arguments, "--workers", 1, "--out", "serial") as serial:
        expected, _ = wait_for_result(serial)
    initial_pids = injector.get_pids()
    # Each worker blocks in its first episode until the fault is removed.
    injector.inject_fault(
        "import ray\n"
        "if ray.is_initialized() and ray.get_runtime_context().get_actor_id():\n"
        "    (STATE_DIRECTORY / f'ran-{os.getpid()}').touch()\n"
        "    while (STATE_DIRECTORY / 'always').exists(): time.sleep(0.05)"
    )
    with start_training(*arguments, "--ray", cluster.address, "--out", "parallel") as training:

        def get_worker_pids():
            assert training.poll() is None, training.stderr.read()
            return injector.get_pids() - initial_pids - {training.pid}

        try:
            wait_until(lambda: len(get_worker_pids()) == 2)
            shutil.rmtree(injector.source_directory)
            cluster.remove_node(removed_node, allow_graceful=False)
            cluster.add_node(**NODE_OPTIONS)
            wait_until(lambda: len(get_worker_pids()) == 3)
            (injector.state_directory / "always").unlink()
            result, errors = wait_for_result(training)
        finally:
            training.kill()
    assert read_fingerprint("parallel") == read_fingerprint("serial") and result["steps"] == expected["steps"]
    assert "Running some episodes again" in errors
    wait_until(lambda: not any(map(is_running, injector.get_pids())), 20)


@pytest.mark.slow
def test_environment_error_is_propagated(workdir, cluster):
    FaultInjector(workdir).inject_fault("import ray; assert not ray.is_initialized(), 'no license'")
    with start_training(TASK, "--ray", cluster.address) as training:
        errors = training.communicate(timeout=240)[1]
    assert training.returncode == 1 and "Traceback" not in errors
    assert f"Error: The task {TASK} raised AssertionError: no license" in errors


@pytest.mark.slow
def test_local_cluster_matches_in_process_training(workdir, ray_directory):
    pytest.importorskip("ray")
    with start_training("furuta", "--generations", 5, "--ray", "local", "--workers", 2, "--out", "on_ray") as training:
        wait_for_result(training)
    assert read_fingerprint("on_ray") == read_fingerprint(evoctl.train("furuta", generations=5))
    assert Path(ray_directory, "ray").is_dir()
    wait_until(lambda: ray_directory not in subprocess.check_output(["ps", "-e", "-ww", "-o", "args"], text=True), 20)


@pytest.mark.parametrize("name", [*PLANTS, "Pendulum-v1", "Acrobot-v1"])
def test_serialized_plant_is_bit_exact(name):
    task = load_task(name, max_steps=100)
    episodes = Episodes(3, 4)
    architecture = build_architecture("linear", task.contract)
    weights = architecture.space.sample(np.random.default_rng(0), 8)
    runner = CompiledRunner(serialize_program(trace_episode(task.training_simulation)), task.horizon)
    remote = runner.run(WorkItem(serialize_program(architecture.program), weights, episodes, range(32)))
    with closing(create_training_backend(task, ExecutionOptions(workers=1))) as backend:
        local = backend.run(architecture.program, weights, episodes).map_arrays(np.ravel)
    assert np.array_equal(remote.returns, local.returns, equal_nan=True) and remote.step_count == local.step_count
    assert np.array_equal(remote.successes, local.successes)


def test_invalid_address_or_missing_ray_is_refused_before_run_is_created(workdir, monkeypatch):
    pytest.importorskip("ray")
    with pytest.raises(evoctl.InputError, match="HOST:PORT"):
        evoctl.train(ray="locl")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        with pytest.raises(evoctl.EvoctlError, match="No Ray cluster answers"):
            evoctl.train(ray=f"127.0.0.1:{closed_port.getsockname()[1]}")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(evoctl.InputError, match="pip install ray"):
        evoctl.train(ray="local")
    assert not list(workdir.iterdir())
