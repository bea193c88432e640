"""Argument parsing and printing. Each command imports its workflow lazily, so that `--help` starts quickly."""
