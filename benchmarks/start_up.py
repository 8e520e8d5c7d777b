"""How long `import metasched` takes, and `metasched list` on 100,000 distinct rows. Needs no GPU.

python benchmarks/start_up.py
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS = 100_000
IMPORT = "import time; start = time.perf_counter(); import metasched; print(time.perf_counter() - start)"


def sizes(rng, keys, least, most):
    return {key: rng.randint(least, most) for key in keys}


def gemms(rng):
    rows = (",".join(map(str, sizes(rng, "mnk", 1, 9000).values())) + ",fp16,1,3\n" for _ in range(ROWS))
    return "m,n,k,dtype,b_t,count\n" + "".join(rows)


def convolutions(rng):
    fixed = {"r": 3, "s": 3, "pad_h": 1, "pad_w": 1, "dtype": "half"}
    return "".join(json.dumps(sizes(rng, "nhw", 4, 64) | sizes(rng, "ck", 1, 512) | fixed) + "\n" for _ in range(ROWS))


imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(9)]
print(f"import metasched: median {statistics.median(imports):.2f} s")
with tempfile.TemporaryDirectory() as folder:
    for name, text in ("gemms.csv", gemms), ("convolutions.jsonl", convolutions):
        (path := Path(folder, name)).write_text(text(random.Random(0)))
        start = time.perf_counter()
        lines = subprocess.check_output([sys.executable, "-m", "metasched", "list", path, "--json"]).count(b"\n")
        print(f"metasched list {name} --json: {lines:,} rows in {time.perf_counter() - start:.1f} s")
