import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(path for path in ROOT.glob("examples/*.py") if path.stem != "common")
PAGES = [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in path.read_text()]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_examples(tmp_path, script):
    command = [sys.executable, script, "--config", "1", "--seconds", "0.1"]
    errors = re.findall(r"relative error: (\S+)", subprocess.check_output(command, cwd=tmp_path, text=True))
    assert errors and max(map(float, errors)) < 1e-5


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_python_in_the_manual_runs(tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, check=True)
