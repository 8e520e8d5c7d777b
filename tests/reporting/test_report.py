import math
import shutil
import sqlite3
import subprocess
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import example, given, strategies

import metasched as ms
from metasched.api.vendor_candidates import vendor_candidates
from metasched.codegen import generate
from metasched.database import Database, Record, Winner
from metasched.hardware.target import local_cpu, target_named
from metasched.reporting.plots import Scale
from metasched.reporting.searches import searches_in
from tests.support import command, sketch_named, valid_sample

pytestmark = pytest.mark.usefixtures("warm_workers")
NASTY = '</title></style><script>alert("x")</script><img src=x onerror=1>&amp;'
H100 = target_named("H100 (sm_90, 132 SMs)")
GEMM = ms.workload("gemm", m=512, n=256, k=128, dtype="float16")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"


def fill(db, workload):
    """Six generated candidates over two runs, two failures, and a call of cuBLAS that loses."""
    sketch = sketch_named(workload, H100, "mma tiles")
    schedules = [valid_sample(sketch, H100, seed) for seed in range(8)]
    library = next(vendor_candidates(ms.sketches(workload, H100, "cublas"), H100))
    with Database(db) as database:
        for schedule, latency_us in zip(schedules, (9.0, 12.0, 7.0, 8.0, 5.0, 6.0, None, None)):
            failure = (None, "") if latency_us else ("crash", NASTY)
            assert database.add(workload, H100, Record(schedule.trace, latency_us, *failure))
        for schedule, latency_us in (schedules[4], 5.0), (library, 10.0):
            database.offer_winner(
                workload,
                H100,
                Winner(schedule.trace, latency_us, generate(schedule.program(), H100), schedule.trace.origin),
            )
        database.execute("UPDATE measurements SET time = id + 1000 * (id > 3)")


def test_the_figures_are_those_of_the_database(db, tmp_path):
    fill(db, GEMM)
    with Database(db) as database:
        (search,) = searches_in(database, [])
    assert [point[:2] for point in search.improvements] == [(0, 9), (2, 7), (3, 5)] and search.seconds == 6
    assert [measured for _, measured in search.predictions] == [9, 12, 7, 8, 5, 6]
    page = Page(ms.report([], tmp_path / "page.html", db))
    for expected in "5 µs", "6.711", "cublas\n10 µs\n0.50×", "crash\n2\n", "sch.tensorize", "__global__", "3.0 TB/s":
        assert expected in page.text
    assert [name for name, _ in page.tags].count("svg") == 3


@pytest.mark.parametrize("is_named", [False, True])
def test_names_stay_text_and_nothing_is_fetched(tmp_path, is_named):
    fill(db := tmp_path / "<b>.db", workload := ms.Workload(GEMM.inputs, GEMM.outputs, NASTY))
    page = Page(ms.report([workload] * is_named, tmp_path / "page.html", db))
    assert page.text.count(NASTY) >= 3 and "needs the definition" not in page.text
    assert not {"script", "img", "link", "b"} & {name for name, _ in page.tags}
    assert all("src" not in each and each.get("href", "#")[0] == "#" for _, each in page.tags)


def test_the_command_reports_on_a_real_search_and_on_a_stored_database(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "data/format-1.sqlite", tmp_path / "metasched.db")
    ms.tune(ms.workload("softmax", m=4, n=32), "cpu", trials=1, db=tmp_path / "metasched.db")
    subprocess.run(command("report"), cwd=tmp_path, check=True)
    subprocess.run(command("report", "softmax", "m=4", "n=32", "-o", "one.html"), cwd=tmp_path, check=True)
    whole, one = ([name for name, _ in Page(tmp_path / x).tags].count("section") for x in ("report.html", "one.html"))
    assert whole > one == 1 and str(local_cpu()) in Page(tmp_path / "one.html").text


def test_damage_is_skipped_and_mistakes_are_named(db, tmp_path):
    fill(db, GEMM)
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.executescript("""
            UPDATE measurements SET trace = '{' WHERE id = 1;
            UPDATE measurements SET latency_us = 'soon' WHERE id = 2;
            DELETE FROM winners;
        """)
    with pytest.warns(ms.TuningWarning, match="measurement 2"):
        assert "There is no winner" in Page(ms.report([GEMM], tmp_path / "page.html", db)).text
        with pytest.raises(ms.ArgumentError, match="would be lost"):
            ms.report([], db, db)
    with pytest.raises(ms.DatabaseError, match="has nothing of softmax"):
        ms.report([ms.workload("softmax", m=1, n=2)], tmp_path / "page.html", db)


@given(strategies.lists(strategies.floats(1e-4, 1e8), min_size=1, max_size=3), strategies.booleans())
@example([2.5e7, 8.1e7], True)
def test_an_axis_has_a_few_ticks_within_it(values, is_logarithmic):
    axis = Scale("", values, is_logarithmic)
    assert 2 <= len(axis.ticks) <= 8 and all(0 <= axis.share(x) <= 1 for x in (*axis.ticks, *values))
    assert math.isclose(axis.share(axis.most), 1)


def test_a_device_is_known_by_its_name():
    for target in H100, local_cpu():
        found = target_named(str(target))
        assert (str(found), found.vector_registers) == (str(target), target.vector_registers)
