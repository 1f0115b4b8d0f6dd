"""Fills the templates. Users' text is escaped in HTML by itself, and in Markdown by the filter `md`."""

from functools import cache
from typing import Any

import jinja2

from evalkit.report import describe
from evalkit.report.table import markdown_text, one_line


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("evalkit.report")
    environment = jinja2.Environment(
        loader=loader,
        autoescape=lambda name: ".html" in (name or ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(md=markdown_text, one_line=one_line, command=describe.command, caveat=describe.caveat)
    environment.globals["source"] = lambda name: loader.get_source(environment, name)[0]
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.jinja").render(**values)
