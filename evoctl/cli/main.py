"""The entry point of the `evoctl` command."""

import atexit
import gc
from typing import Any

import click

from evoctl.cli.capture import capture_command
from evoctl.cli.common import print_log_records
from evoctl.cli.compare import compare_command
from evoctl.cli.evaluate import eval_command
from evoctl.cli.export import export_command
from evoctl.cli.fit import fit_command
from evoctl.cli.identify import identify_command
from evoctl.cli.init import init_command
from evoctl.cli.listing import list_command
from evoctl.cli.report import report_command
from evoctl.cli.train import train_command
from evoctl.cli.upload import upload_command
from evoctl.cli.verify import verify_command
from evoctl.errors import EvoctlError
from evoctl.version import __version__

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


class _CommandGroup(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as the main program. Garbage collection is reduced, since it would take a fifth of a short run."""
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
        return super().__call__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with print_log_records():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits without a message
        except (EvoctlError, OSError, MemoryError) as error:
            exception = click.ClickException(str(error) or "Out of memory. Use a smaller population or controller.")
            exception.show()
            ctx.exit(getattr(error, "exit_status", 1))


@click.group(
    cls=_CommandGroup,
    commands=[
        train_command,
        eval_command,
        export_command,
        verify_command,
        capture_command,
        upload_command,
        report_command,
        compare_command,
        fit_command,
        identify_command,
        init_command,
        list_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="evoctl")
def main() -> None:
    """Evolve a compact controller, export it to C or Python, and prove that the export is exact.

    \b
    evoctl train Pendulum-v1
    evoctl export --target c
    evoctl verify
    """
