import subprocess
import sys
from pathlib import Path

import pytest


def test_a_sample_of_pytorchs_own_cases_agrees_with_eager():
    """Importing them freezes `torch.backends` and changes other settings, for the rest of the process."""
    pytest.importorskip("expecttest")
    cases = Path(__file__).with_name("opinfo_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:logging", cases]
    done = subprocess.run(command, cwd=cases.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
