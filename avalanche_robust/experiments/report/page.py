"""The report as one HTML page that needs no other file."""

from base64 import b64encode
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from .comparisons import Comparison, list_options
from .figures import Picture
from .tables import Table


@dataclass(frozen=True)
class Section:
    comparison: Comparison
    main: Table
    ablation: Table | None
    stages: Table | None
    pictures: list[Picture]


def to_html(name: str, sections: list[Section], left_out: list[Table]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda png: b64encode(png).decode()
    environment.filters["options"] = list_options
    template = environment.get_template("page.html")
    return template.render(name=name, sections=sections, left_out=left_out)
