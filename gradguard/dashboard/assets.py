"""The page's scripts and style, which the tab serves and the HTML report embeds."""

from __future__ import annotations

from pathlib import Path

_STATIC = Path(__file__).with_name("static")


def scripts() -> dict[str, str]:
    """ES modules by name. They import each other as `./NAME`."""
    modules = {file.name: file.read_text("utf-8") for file in sorted(_STATIC.glob("*.js"))}
    # uPlot's only minified build is not a module.
    modules["uplot.js"] = (_STATIC / "vendor/uPlot.iife.min.js").read_text("utf-8") + "\nexport default uPlot;\n"
    return modules


def style() -> str:
    """All style sheets as one. uPlot's comes first, so that ours override it."""
    sheets = [_STATIC / "vendor/uPlot.min.css", *sorted(_STATIC.glob("*.css"))]
    return "\n".join(sheet.read_text("utf-8") for sheet in sheets)


def chart_licence() -> str:
    return (_STATIC / "vendor/LICENSE").read_text("utf-8")
