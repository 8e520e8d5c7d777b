"""The figures of the page."""

import statistics
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from metasched.cost_model.estimate import peak_bytes_per_us, peak_flops_per_us
from metasched.reporting.markup import Content, table, tag
from metasched.reporting.plots import Plot, Scale
from metasched.reporting.searches import Search
from metasched.units import duration
from metasched.vendor import GENERATED

_MOST_MESSAGES, _MESSAGE_CHARACTERS = 3, 400
_UNKNOWN = "This needs the definition, which the database lacks: tune the workload again, or name it for the report."


def figure(title: str, content: Content, caption: str = "") -> Element:
    return tag("figure", tag("h3", title), content, tag("figcaption", caption) if caption else None)


def progress(search: Search) -> Element:
    title, steps = "Best time against tuning time", search.improvements
    if not steps:
        return figure(title, None, "No candidate has a time.")
    times = [point.latency_us for point in steps + search.sample]
    slowest = max(steps[0].latency_us, min(max(times), 8 * steps[-1].latency_us))
    plot = Plot(Scale("seconds from the first trial", [search.seconds], False), Scale("µs", [min(times), slowest]))
    for point in (point for point in search.sample if point.latency_us <= slowest):
        plot.dot(point.seconds, point.latency_us, f"faint {point.origin}")
    ends = [point.seconds for point in steps[1:]] + [search.seconds]
    plot.line([(x, point.latency_us) for point, end in zip(steps, ends) for x in (point.seconds, end)], "best")
    found = f"The best was found after {steps[-1].seconds:.1f} of {search.seconds:.1f} s."
    return figure(title, plot.svg, f"{found} Dots are a sample of the candidates, without the slowest.")


def predictions(search: Search) -> Element:
    title, pairs = "Predicted against measured", search.predictions
    if not pairs:
        return figure(title, None, "No generated candidate has a time." if search.workload else _UNKNOWN)
    times = [time for pair in pairs for time in pair]
    plot = Plot(Scale("predicted µs", times), Scale("measured µs", times))
    plot.line([(plot.x.least, plot.y.least), (plot.x.most, plot.y.most)], "guide")
    for pair in pairs:
        plot.dot(*pair, f"faint {GENERATED}")
    caption = f"{len(pairs)} generated candidates, as the model sees them before it has measured any."
    if all(len(set(side)) > 2 for side in zip(*pairs)):
        ranks = (np.searchsorted(sorted(side), side).tolist() for side in zip(*pairs))
        caption += f" Their rank correlation is {statistics.correlation(*ranks):.2f}."
    return figure(title, plot.svg, caption)


def origins(search: Search) -> Element:
    title, winners = "Generated against libraries", search.winners
    if not winners:
        return figure(title, None, "There is no winner.")
    shares = [winners[0].latency_us / each.latency_us for each in winners]
    rows = (
        (
            x.origin,
            duration(x.latency_us),
            f"{share:.2f}×",
            tag("div", kind=f"bar {x.origin}", style=f"width:{share:.0%}"),
        )
        for x, share in zip(winners, shares)
    )
    alone = "No other origin has a kernel here." * (len(winners) == 1)
    return figure(title, table(("origin", "best time", "speed", ""), rows, "origins"), alone)


def failures(search: Search) -> Element:
    title = "Why candidates failed"
    if not search.failures:
        return figure(title, None, f"None of {search.summary.trials:,} failed.")
    rows = []
    for kind, messages in sorted(search.failures.items(), key=lambda pair: -pair[1].total()):
        commonest = (f"{count} × {text[:_MESSAGE_CHARACTERS]}" for text, count in messages.most_common(_MOST_MESSAGES))
        rows.append((kind, f"{messages.total():,}", tag("div", *(tag("pre", each) for each in commonest))))
    return figure(title, table(("kind", "count", "commonest messages"), rows, "failures"))


def roofline(device: str, searches: Sequence[Search]) -> Element:
    """Rates are in TFLOP/s, which are millions in a microsecond."""
    title, points, roofs, bandwidth = f"Roofline of {device}", [], set[float](), None
    for each in searches:
        if (workload := each.workload) and each.target and each.winners and workload.flops:
            points.append((workload.flops / workload.nbytes, workload.flops / each.winners[0].latency_us / 1e6, each))
            roofs.add(peak_flops_per_us(workload, each.target) / 1e6)
            bandwidth = peak_bytes_per_us(each.target) / 1e6 if each.target.is_gpu else None
    if not points:
        return figure(title, None, "No kernel does arithmetic." if all(x.workload for x in searches) else _UNKNOWN)
    ridges = [roof / bandwidth * factor for roof in roofs for factor in (0.25, 8)] if bandwidth else []
    x = Scale("operations for each byte", [x * factor for x, _, _ in points for factor in (0.5, 2)] + ridges)
    y = Scale("TFLOP/s", [*(y / 2 for _, y, _ in points), *(y for _, y, _ in points), max(roofs) * 1.5, min(roofs) / 4])
    plot = Plot(x, y)
    for roof in roofs:
        start = max(x.least, y.least / bandwidth) if bandwidth else x.least
        slope = [(start, start * bandwidth), (roof / bandwidth, roof)] if bandwidth else [(start, roof)]
        plot.line([*slope, (x.most, roof)], "guide")
        plot.label(x.most, roof, f"{roof:,.0f}" if roof >= 100 else f"{roof:.2g}")
    for intensity, rate, each in points:
        plot.dot(intensity, rate, each.winners[0].origin, f"{each.summary.workload}: {rate:.3g} TFLOP/s")
    memory = f", and {bandwidth:.1f} TB/s" if bandwidth else ""
    roofs_are = f"The roofs are estimates: a peak for each kind of operand{memory}."
    return figure(title, plot.svg, f"A dot for each winner, with each byte counted once. {roofs_are}")
