"""The Jinja environment for generated files."""

import functools
from typing import Any

import jinja2

from evoctl.codegen.names import escape_comment


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("evoctl.templates", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        autoescape=jinja2.select_autoescape(["html.j2"], default=False),
    )
    environment.filters["comment"] = escape_comment
    return environment


def render_template(template: str, /, **context: Any) -> str:
    """Return the text of `template`, a path under templates/, rendered with the variables `context`."""
    return _get_environment().get_template(template).render(context)
