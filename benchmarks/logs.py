"""Measure the time and peak memory of reading and fitting a log, as the row count grows tenfold. Unix only.

    python benchmarks/logs.py [ROWS]...

Each figure is for a separate process, including start-up. The baseline for reading is NumPy's loadtxt, which accepts
only well-formed files.
"""

from common import create_parser, create_temporary_directory, parse_options, run_python

WRITE_LOG_SCRIPT = """
import numpy as np
x = np.random.default_rng(0).normal(size=({row_count}, 6))
y = np.tanh(x[:, 0] + x[:, 1] * x[:, 2]) + 0.3 * x[:, 3]
np.savetxt('log.csv', np.column_stack([x, y]), '%.7g', ',', header='a,b,c,d,e,f,y', comments='')
"""
SCRIPTS = {
    "numpy.loadtxt": "import numpy; numpy.loadtxt('log.csv', delimiter=',', skiprows=1)",
    "read_log": "from evoctl.data import read_log; log = read_log('log.csv'); log.numbers(log.get_numeric_columns())",
    **{
        f"fit {spec}": f"import evoctl; evoctl.fit('log.csv', controller='{spec}')"
        for spec in ("linear", "rbf:40", "tree:6", "mlp:16")
    },
}


def main():
    parser = create_parser(__doc__, scripts=SCRIPTS)
    parser.add_argument("row_counts", nargs="*", type=int, default=[100_000, 1_000_000], metavar="ROWS")
    # At this size, start-up dominates the cost, so one process runs all the scripts.
    options = parse_options(parser, row_counts=[100], scripts={"all scripts": "\n".join(SCRIPTS.values())})
    for row_count in options.row_counts:
        with create_temporary_directory() as directory:
            run_python("-c", WRITE_LOG_SCRIPT.format(row_count=row_count), cwd=directory)
            print(f"\n{row_count:,} rows of 7 columns, {(directory / 'log.csv').stat().st_size / 1e6:.0f} MB")
            print(f"{'':16}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}")
            for name, script in options.scripts.items():
                _, wall_seconds, cpu_seconds, peak_bytes = run_python("-c", script, cwd=directory)
                print(f"{name:16}{wall_seconds:8.2f}{cpu_seconds:8.2f}{peak_bytes / 1e6:9.0f}", flush=True)


if __name__ == "__main__":
    main()
