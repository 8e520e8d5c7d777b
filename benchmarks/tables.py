"""Measures the tables of docs/performance.md, each of which names its parts in parts.toml.

python benchmarks/tables.py                  # lists the parts
python benchmarks/tables.py suite chains     # or `all`

A part has a folder of its own, with its databases and its log. It goes on from what that holds.
"""

import argparse
import os
import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
PARTS = tomllib.loads((HERE / "parts.toml").read_text())


def measured(part, folder, lists):
    """Whether all its commands succeed. One that fails does not keep the others from running."""
    folder.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "HERE": str(HERE), "LISTS": str(lists), "PYTHONUNBUFFERED": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE.parent)]))

    def run(command):
        logged = f"set -o pipefail; {{ {command}; }} | tee -a log.txt"
        return subprocess.run(["bash", "-c", logged], cwd=folder, env=environment).returncode

    return not any(list(map(run, PARTS[part]["commands"])))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--output", type=Path, default=Path("results"), help="for the parts' folders")
    parser.add_argument("--lists", type=Path, help="a folder of CSV files, from which the sweep draws its shapes")
    options = parser.parse_args()
    parts = list(PARTS) if options.parts == ["all"] else options.parts
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; run it without arguments for a list")
    if "sweep" in parts and not (options.lists and any(options.lists.glob("*.csv"))):
        parser.error("the sweep needs --lists, a folder with CSV files")
    for name, part in () if parts else PARTS.items():
        print(f"{name:24} on a {part['on']}")
    lists = (options.lists or Path()).resolve()
    if failed := [part for part in parts if not measured(part, options.output / part, lists)]:
        sys.exit(f"commands failed in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
