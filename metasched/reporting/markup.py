"""Builds a page as a tree, so that no text can become markup."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

Content = Element | str | None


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


def table(heads: Iterable[str], rows: Iterable[Iterable[Content]], kind: str) -> Element:
    head = tag("thead", tag("tr", *(tag("th", each) for each in heads)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, kind=kind), kind="wide")
