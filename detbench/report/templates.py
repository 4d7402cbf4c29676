"""Loads the HTML templates that lie beside this module. They escape all that they are given."""

from functools import cache
from pathlib import Path

import jinja2

from detbench.report.charts import HEIGHT, WIDTH
from detbench.report.drawing import colour_of
from detbench.report.tables import percent


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    environment.filters["class_colour"] = lambda index: f"rgb{colour_of(index + 1)}"
    return environment.get_template(name, globals={"W": WIDTH, "H": HEIGHT})
