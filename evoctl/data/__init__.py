"""Reading log files (text, spreadsheets and MATLAB files), and writing the episode logs of `eval --log`."""

from evoctl.data.log import Log
from evoctl.data.reader import read_log

__all__ = ["Log", "read_log"]
