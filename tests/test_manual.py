import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import metasched as ms
from metasched.cli.commands import app
from tests.support import SCALE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page):
    text = page.read_text()
    if SCALE == 1:  # a longer search only finds a faster kernel
        text = re.sub(r'(--seconds |seconds=|"seconds": )\d+', r"\g<1>1", text)
    found = re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL)
    if any("import torch" in code for _, code in found):
        pytest.importorskip("torch")
    return found


@pytest.mark.parametrize(
    "page", [x for x in PAGES if x != TUTORIAL and "```python" in x.read_text()], ids=lambda path: path.name
)
def test_the_python_of_a_page_runs(tmp_path, page):
    script = "\n".join(code for language, code in blocks(page) if language == "python")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_tutorial_runs_as_it_is_written(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in blocks(TUTORIAL):
        command = [sys.executable, "-c", code] if language == "python" else ["bash", "-ec", code]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed.endswith("\n4 5 10 11\n") and (tmp_path / "report.html").exists()


def test_the_references_name_everything():
    api, commands = ((ROOT / "docs" / name).read_text() for name in ("api.md", "commands.md"))
    assert set(re.findall(r"`ms\.(\w+)", api)) == {*ms.__all__, "pytorch"}
    for name, command in typer.main.get_command(app).commands.items():
        (usage,) = re.findall(rf"^metasched {name}\b.*(?:\n .*)*", commands, re.MULTILINE)
        options = {each for parameter in command.params for each in parameter.opts if each.startswith("--")}
        assert set(re.findall(r"--[a-z]+", usage)) == options


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], anchor
