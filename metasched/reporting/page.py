"""Lays the page out: an overview, and a section for each workload on each device."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from metasched.reporting import figures
from metasched.reporting.markup import Content, document, table, tag
from metasched.reporting.searches import Search
from metasched.units import duration
from metasched.vendor import ORIGINS
from metasched.version import VERSION


def page(db: str, searches: Sequence[Search]) -> str:
    devices = list(dict.fromkeys(str(each.summary.device) for each in searches))
    rooflines = (figures.roofline(x, [each for each in searches if each.summary.device == x]) for x in devices)
    trials = sum(each.summary.trials for each in searches)
    return document(
        f"metasched: {db}",
        tag("h1", "Tuning report"),
        tag("p", f"{trials:,} trials from {db}, by metasched {VERSION}", kind="quiet"),
        _overview(searches, has_devices=len(devices) > 1),
        tag("p", *(tag("span", origin, kind=f"key {origin}") for origin in ORIGINS)),
        tag("div", *rooflines, kind="figures"),
        *(_section(number, search) for number, search in enumerate(searches, 1)),
    )


def _overview(searches: Sequence[Search], has_devices: bool) -> Element:
    def row(number: int, search: Search) -> list[Content]:
        summary, workload = search.summary, search.workload
        device = tag("div", str(summary.device), kind="quiet") if has_devices else None
        name = tag("div", tag("a", str(summary.workload), href=f"#search-{number}"), device)
        if not search.winners:
            return [name, "none", "", "", f"{summary.trials:,}", f"{summary.failed:,}"]
        _, latency_us, _, origin = search.winners[0]
        rate = (
            f"{workload.flops / latency_us / 1e6:,.{1 if workload.flops > 1e7 * latency_us else 3}f}"
            if workload
            else ""
        )
        return [name, duration(latency_us), rate, origin, f"{summary.trials:,}", f"{summary.failed:,}"]

    rows = (row(*each) for each in enumerate(searches, 1))
    return table(("workload", "best time", "TFLOP/s", "origin", "trials", "failed"), rows, "overview")


def _section(number: int, search: Search) -> Element:
    drawn = (each(search) for each in (figures.progress, figures.predictions, figures.origins, figures.failures))
    texts = (
        {"trace": str(search.winners[0].trace), "source": search.winners[0].source.listing} if search.winners else {}
    )
    return tag(
        "section",
        tag("h2", str(search.summary.workload)),
        tag("p", str(search.summary.device), kind="quiet"),
        tag("div", *drawn, kind="figures"),
        *(tag("details", tag("summary", f"The winner's {name}"), tag("pre", text)) for name, text in texts.items()),
        id=f"search-{number}",
    )
