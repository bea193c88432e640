"""Compare CMA-ES, PSO, EO and EPSO with the closed-form solution of kernel ridge regression.

    python benchmarks/krr.py [TRAIN.csv TEST.csv]

Without files, it generates 40 training and 10 test rows, as examples/kernel_ridge.py does. Accuracy is the fraction of
predictions within 10% of the true value. The first part times `evoctl.fit`. The second gives each method the same
evaluation budget, on the dual loss that `fit` uses and on the squared error of the published experiment.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # read when NumPy loads

import runpy

import numpy as np
from common import EXAMPLE_DIRECTORY, create_parser, create_temporary_directory, parse_options
from scipy.stats import mannwhitneyu
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

import evoctl
from evoctl.controllers.families.rbf import FittedRbf
from evoctl.data import read_log
from evoctl.fitting.dataset import Dataset
from evoctl.fitting.evolution import create_search_space
from evoctl.fitting.kernel_ridge import create_kernel_loss
from evoctl.fitting.problem import Problem, Quadratic
from evoctl.optimizers import make_optimizer
from evoctl.runs.run import open_run
from evoctl.verification.targets import HostTarget
from evoctl.verification.toolchain import find_host_compiler

GAMMA = 0.1
ALPHA = 0.001
POPULATION = 200
TARGET_ACCURACY = 0.975
# EPSO also lowers its inertia from PSO's 0.729 to 0.4. The second and fourth entries isolate that effect.
METHODS = {
    "epso": ("epso", {}),
    "epso, inertia 0.729": ("epso", {"final_inertia": 0.729}),
    "pso": ("pso", {}),
    "pso, inertia 0.4": ("pso", {"inertia": 0.4}),
    "eo": ("eo", {}),
    "cmaes": ("cmaes", {}),
}


def fit_model(train, test, run_directory, **settings):
    return evoctl.fit(train.log.path, test=test.log.path, gamma=GAMMA, alpha=ALPHA, out=run_directory, **settings)


def compare_closed_form(train, test, directory):
    """Print the closed form's accuracy, and the largest difference between its C export and scikit-learn."""
    fit = fit_model(train, test, directory / "closed_form")
    (header,) = evoctl.export(fit, "c", dir=directory).files
    inputs = np.vstack([train.inputs, test.inputs])
    target = HostTarget(header, open_run(fit).controller, find_host_compiler(None), len(inputs))
    target.reset()
    expected = KernelRidge(ALPHA, kernel="rbf", gamma=GAMMA).fit(train.inputs, train.outputs).predict(inputs)
    max_error = np.abs(target.step_all(inputs).ravel() - expected.ravel()).max()
    print(f"Closed form: accuracy {fit.train_within_10pct:.3f} and {fit.test_within_10pct:.3f} on the test rows")
    print(f"The exported C is within {max_error:.1e} of KernelRidge")


def time_fits(train, test, directory, seed_count, generations):
    """Print the accuracy and the time of `evoctl.fit` with CMA-ES and with EPSO."""
    print(f"\nevoctl.fit, {seed_count} seeds: runs at {TARGET_ACCURACY} or more, median train and test accuracy,")
    print("median evaluations, and maximum seconds")
    for name, population in ("cmaes", None), ("epso", POPULATION):
        settings = {"optimizer": name, "population": population, "generations": generations}
        fits = [
            fit_model(train, test, directory / f"{name}{seed}", seed=seed, **settings) for seed in range(seed_count)
        ]
        success_count = sum(fit.train_within_10pct >= TARGET_ACCURACY for fit in fits)
        medians = np.median([(fit.train_within_10pct, fit.test_within_10pct, fit.evaluations) for fit in fits], axis=0)
        max_seconds = max(fit.seconds for fit in fits)
        print("{:6}{:4}{:8.3f}{:8.3f}{:12,.0f}{:8.2f}".format(name, success_count, *medians, max_seconds), flush=True)


def compare_methods(train, test, seed_count, max_evaluations):
    """Print the accuracy of each of METHODS after `max_evaluations`, on both losses."""
    train_inputs = train.inputs
    targets = train.outputs
    space = create_search_space(
        Problem(train.create_contract(), train_inputs, targets, is_unscaled=True),
        FittedRbf(train_inputs, GAMMA, np.zeros(targets.T.shape)),
    )
    kernel, test_kernel = (rbf_kernel(dataset.inputs, train_inputs, gamma=GAMMA) for dataset in (train, test))
    losses = {
        "dual": create_kernel_loss(train_inputs, targets, train_inputs, GAMMA, ALPHA),
        "squared error": Quadratic(kernel @ kernel, kernel @ targets),
    }
    for loss_name, loss in losses.items():
        print(f"\n{loss_name}, {max_evaluations:,} evaluations, {seed_count} seeds: runs at {TARGET_ACCURACY} or more,")
        print("median train and test accuracy, median training RMSE, and its Mann-Whitney p-value against EPSO's")
        rmse = {}
        for name, method in METHODS.items():
            solutions = [minimize_loss(*method, space, loss, seed, max_evaluations) for seed in range(seed_count)]
            weights = np.transpose(solutions)
            rmse[name] = np.sqrt(np.square(kernel @ weights - targets).mean(axis=0))
            train_accuracy = compute_accuracy(kernel @ weights, targets)
            test_accuracy = compute_accuracy(test_kernel @ weights, test.outputs)
            success_count = sum(train_accuracy >= TARGET_ACCURACY)
            medians = map(np.median, (train_accuracy, test_accuracy, rmse[name]))
            p_value = mannwhitneyu(rmse[name], rmse["epso"]).pvalue
            print("{:20}{:4}{:8.3f}{:8.3f}{:9.4f}{:9.2g}".format(name, success_count, *medians, p_value), flush=True)


def minimize_loss(optimizer_name, settings, space, loss, seed, max_evaluations):
    """Return the best weights of the generations that fit within `max_evaluations`."""
    optimizer = make_optimizer(optimizer_name, space, population=POPULATION, seed=seed, options=settings)
    evaluation_count = 0
    while (evaluation_count := evaluation_count + len(candidates := optimizer.ask())) <= max_evaluations:
        optimizer.tell(-loss(candidates))
    return optimizer.best


def compute_accuracy(predicted, expected):
    """Return, for each column of `predicted`, the fraction of rows within 10% of `expected`."""
    return np.mean(np.abs(predicted - expected) <= 0.1 * np.abs(expected), axis=0)


def main():
    parser = create_parser(__doc__, fit_generations=None)
    parser.add_argument("files", nargs="*", metavar="CSV")
    parser.add_argument("--seeds", type=int, default=20, help="for the second part; the first uses half as many")
    parser.add_argument("--evaluations", type=int, default=200_000, help="for each run of the second part")
    options = parse_options(parser, seeds=2, evaluations=600, fit_generations=3)
    with create_temporary_directory() as directory:
        paths = options.files or runpy.run_path(str(EXAMPLE_DIRECTORY / "kernel_ridge.py"))["write_datasets"](directory)
        train, test = (Dataset.from_log(read_log(path), None, None) for path in paths)
        compare_closed_form(train, test, directory)
        time_fits(train, test, directory, max(1, options.seeds // 2), options.fit_generations)
        compare_methods(train, test, options.seeds, options.evaluations)


if __name__ == "__main__":
    main()
