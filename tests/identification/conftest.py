import numpy as np
import pytest


@pytest.fixture
def save_log(workdir):
    """Return a function that writes columns as a CSV file in the working directory."""

    def write_csv(columns, name="log.csv", header=True):
        header_line = ",".join(columns) if header else ""
        np.savetxt(name, np.column_stack(list(columns.values())), "%.9g", ",", header=header_line, comments="")
        return name

    return write_csv
