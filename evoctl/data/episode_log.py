"""The CSV format of `eval --log`. The header holds all the metadata that `fit` needs, so the file is a plain table.

episode,step,reward,obs.angle (rad),obs.speed (rad/s),act.torque (-2 to 2 N*m)
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evoctl.contract import ACTION, OBSERVATION, Contract, Input, Output, get_default_fallback
from evoctl.data.log import Log
from evoctl.errors import InputError
from evoctl.files import check_overwrite, format_csv, write_atomically

if TYPE_CHECKING:
    from evoctl.rollouts.base import Trajectory

_LEADING_COLUMNS = ("episode", "step", "reward")
_MAX_HEADER_LENGTH = 10**6
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|inf)"
_LIMITS = re.compile(rf"(?:(choice|whole) )?({_NUMBER}) to ({_NUMBER})(?: (.*))?", re.IGNORECASE)


def write_episodes(path: Path, contract: Contract, first_seed: int, trajectories: Iterable[Trajectory]) -> None:
    """Write one row for each step of `trajectories`, whose seeds count up from `first_seed`."""
    write_atomically(path, format_csv(_generate_rows(contract, first_seed, trajectories)))


def _generate_rows(contract: Contract, first_seed: int, trajectories: Iterable[Trajectory]) -> Iterator[list[object]]:
    yield [*_LEADING_COLUMNS, *map(format_input_header, contract.inputs), *map(_format_output_header, contract.outputs)]
    for seed, (observations, actions, rewards, _) in enumerate(trajectories, first_seed):
        # As text, a float32 is the shortest number that reads back exactly.
        steps = zip(rewards.tolist(), observations.astype(str).tolist(), actions.astype(str).tolist(), strict=True)
        for step, (reward, observation, action) in enumerate(steps):
            yield [seed, step, reward, *observation, *action]


def check_log_overwrite(path: Path) -> None:
    """Raise InputError unless `path` is unused or holds an episode log."""
    check_overwrite(path, _is_episode_log, "Give --log a new file.")


def _is_episode_log(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        header = file.readline(_MAX_HEADER_LENGTH)
    pattern = rf'{",".join(_LEADING_COLUMNS)},"?{OBSERVATION}.*,"?{ACTION}.* \({_LIMITS.pattern}\)"?\n'
    return bool(re.fullmatch(pattern, header))


def find_role_columns(names: Sequence[str]) -> tuple[list[int], list[int]] | None:
    """Return the indices of the observation and action columns, or None unless `names` is an episode log's header."""
    observations, actions = (
        [column for column, name in enumerate(names) if _has_role(name, role)] for role in (OBSERVATION, ACTION)
    )
    has_leading_column = any(name.lower() in _LEADING_COLUMNS for name in names)
    return (observations, actions) if has_leading_column and observations and actions else None


def find_signal_name(log: Log, signal: str) -> str | None:
    """Return the name of the column of `log` for `signal`, with or without a role prefix, or None if it has none."""
    return next(filter(log.find_columns, (signal, f"{OBSERVATION}.{signal}", f"{ACTION}.{signal}")), None)


def format_input_header(input: Input) -> str:
    return _format_header(OBSERVATION, input.name, input.unit)


def parse_output_header(name: str, unit: str) -> Output | None:
    """Return the Output whose limits the header field `unit` states, or None if it states no limits."""
    if not (match := _LIMITS.fullmatch(unit)):
        return None
    kind, low, high, unit = (match[1] or "").lower(), float(match[2]), float(match[3]), match[4] or ""
    if low > high or (kind == "choice" and not all(abs(end) < 2**31 and end.is_integer() for end in (low, high))):
        raise InputError(f"The header of {name!r} has the limits {match[0]!r}. Write them as `choice 0 to 2`.")
    return Output(
        name, low, high, get_default_fallback(low, high), unit, whole=kind == "whole", discrete=kind == "choice"
    )


def _format_output_header(output: Output) -> str:
    kind = "choice" if output.discrete else "whole" if output.whole else ""
    return _format_header(ACTION, output.name, f"{kind} {output.low:.10g} to {output.high:.10g} {output.unit}")


def _format_header(role: str, name: str, unit: str) -> str:
    """Return a column header. The `role` prefix also keeps a spreadsheet from evaluating `name` as a formula."""
    name = name if _has_role(name, role) else f"{role}.{name}"
    unit = unit.strip().replace("(", "[").replace(")", "]")
    return " ".join((f"{name} ({unit})" if unit else name).split())


def _has_role(name: str, role: str) -> bool:
    return bool(re.match(rf"{role}($|[.\[ ])", name, re.IGNORECASE))
