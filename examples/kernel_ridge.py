"""Fit kernel ridge regression to 40 rows: in closed form, and by evolving the same 40 weights.

python examples/kernel_ridge.py
"""

import tempfile
from pathlib import Path

import numpy as np

import evoctl


def write_datasets(directory):
    """Write 40 training and 10 test rows from a random 5-10-1 network to `directory`, and return both paths."""
    generator = np.random.default_rng(0)
    hidden_weights = generator.uniform(-0.5, 0.5, (5, 10))
    output_weights = generator.uniform(-0.5, 0.5, 10)
    inputs = generator.uniform(-1, 1, (50, 5))
    rows = np.column_stack([inputs, 0.5 + 0.5 * np.tanh(inputs @ hidden_weights) @ output_weights])
    train_path = directory / "krr_train.csv"
    test_path = directory / "krr_test.csv"
    np.savetxt(train_path, rows[:40], "%.4f", ",")
    np.savetxt(test_path, rows[40:], "%.4f", ",")
    return train_path, test_path


def main():
    with tempfile.TemporaryDirectory() as directory:
        train_path, test_path = write_datasets(Path(directory))
        print(f"{'':12}{'within 10%: train':>18}{'test':>7}{'test RMSE':>11}{'seconds':>9}")
        for optimizer, population in (None, None), ("cmaes", None), ("epso", 200):
            settings = {"gamma": 0.1, "alpha": 0.001, "optimizer": optimizer, "population": population}
            model = evoctl.fit(train_path, test=test_path, **settings)
            print(
                f"{optimizer or 'closed form':12}{model.train_within_10pct:18.3f}{model.test_within_10pct:7.3f}"
                f"{model.test_rmse:11.4f}{model.seconds:9.2f}"
            )
    evoctl.export(model, "c", name="krr")
    print("The C header is bit-exact:", evoctl.verify(model, name="krr").ok)


if __name__ == "__main__":
    main()
