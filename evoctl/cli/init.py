import shlex

import click


@click.command("init", short_help="Start a project for your own plant.")
@click.argument("dir", default=".")
def init_command(dir: str) -> None:
    """Start a project for your own plant: plant.py, evoctl.toml and test_sil.py, in DIR (default: here)."""
    from evoctl.workflows.init import init

    for path in init(dir):
        click.echo(f"Wrote {path}")
    click.echo(f"Next: {'' if dir == '.' else f'cd {shlex.quote(dir)} && '}evoctl train --export")
