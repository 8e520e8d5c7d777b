"""Builds a page as a tree, so that no text can become markup."""

from collections.abc import Iterable
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

Content = Element | str | None
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def tag(name: str, /, *content: Content, **attributes: object) -> Element:
    """`kind` stands for `class`, and an underscore for a hyphen."""
    named = {"class" if key == "kind" else key.replace("_", "-"): value for key, value in attributes.items()}
    element = Element(name, {key: f"{x:.1f}" if isinstance(x, float) else str(x) for key, x in named.items()})
    for part in content:
        if isinstance(part, Element):
            element.append(part)
        elif part and len(element):
            element[-1].tail = (element[-1].tail or "") + part
        elif part:
            element.text = (element.text or "") + part
    return element


def document(title: str, *content: Content) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("style", files("metasched.reporting").joinpath("style.css").read_text()),
    )
    page = tag("html", head, tag("body", *content), lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, 'unicode', method='html')}\n"


def table(heads: Iterable[str], rows: Iterable[Iterable[Content]], kind: str) -> Element:
    head = tag("thead", tag("tr", *(tag("th", each) for each in heads)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, kind=kind), kind="wide")
