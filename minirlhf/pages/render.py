"""Fills in a page's template. Whatever is put in stays text."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from minirlhf.errors import printable
from minirlhf.pages.text import brief, number


def render(template: str, **values: Any) -> Markup:
    """Returns the HTML of a template, which is named by its path in the package: "pages/base.html"."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, brief=brief)
    return Markup(environment.get_template(template).render(values))
