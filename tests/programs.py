"""Programs as people write them, each with what it must compute. Together they use every form of the text."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import metasched as ms


class Case(NamedTuple):
    text: str
    expected: Callable  # from the inputs

    @property
    def name(self):
        return self.text.split("def ")[-1].split("(")[0]

    def inputs(self):
        """Small whole numbers, so that every order of summing gives the same bits."""
        rng = np.random.default_rng(0)
        return [rng.integers(-9, 10, x.shape).astype(x.dtype.numpy) for x in ms.parse(self.text).inputs]

    def check(self, function):
        inputs = self.inputs()
        found, expected = function(*inputs), self.expected(*inputs)
        found, expected = (x if isinstance(x, tuple) else (x,) for x in (found, expected))
        for one, other in zip(found, expected, strict=True):
            np.testing.assert_array_equal(one, other)


def _collatz(start):
    steps = 0
    while start > 1:
        start, steps = start * 3 + 1 if start % 2 else start // 2, steps + 1
    return steps


ANYWHERE = [
    Case(
        """\
def with_init(A: float32[6, 5], B: float32[7, 5], *, C: float32[6, 7]):
    for i, j0, j1, k in grid(6, 2, 4, 5):
        j = j0 * 4 + j1
        with stage("update", where=j < 7, note="any text", weight=0.5):
            with init(k):
                C[i, j] = 1.0
            C[i, j] += A[i, k] * B[j, k]
""",
        lambda a, b: a @ b.T + 1,
    ),
    Case(
        """\
def views(A: float32[8, 4, 8], *, B: float32[4, 2]):
    for i, j in grid(4, 2):
        slab = view(A[0:8, i, j * 4:j * 4 + 4])
        total = view(B[i, j])
        total[()] = 0.0
        for half in range(2):
            square = view(slab[half * 4:half * 4 + 4, 0:4])
            for d in range(4):
                total[()] += square[d, d]
""",
        lambda a: np.einsum("hdijd->ij", a.reshape(2, 4, 4, 2, 4)),
    ),
    Case(
        """\
def rank_zero(A: float32[()], *, B: float32[()]):
    T = alloc(float32[()], "global", note=("a", 1))
    T[()] = max(min(A[()], 2.2), -5.0)
    B[()] = abs(T[()]) if T[()] < 0.0 else -T[()]
""",
        lambda a: -np.clip(a, -5, np.float32(2.2)),
    ),
    Case(
        """\
def divisions(A: int32[32], B: int32[32], *, Q: int32[4, 32]):
    for i in range(32):
        Q[0, i] = A[i] // B[i]
        Q[1, i] = A[i] % B[i]
        Q[2, i] = truncdiv(A[i], B[i])
        Q[3, i] = truncmod(A[i], B[i]) + cast(truncdiv(i - 16, 4) * 100, int32)
""",
        lambda a, b: (
            np.array(
                [
                    [x // y, x % y, int(x / y), x - int(x / y) * y + int((i - 16) / 4) * 100]
                    if y
                    else [0, 0, 0, int((i - 16) / 4) * 100]
                    for i, (x, y) in enumerate(zip(a.tolist(), b.tolist()))
                ]
            ).T
        ),
    ),
    Case(
        """\
def collatz(A: int32[12], *, steps: int32[12]):
    n = alloc(int32[()], "local")
    for i in range(12):
        n[()] = abs(A[i])
        while int32(1) < n[()]:
            n[()] = n[()] * int32(3) + int32(1) if n[()] % int32(2) == int32(1) else n[()] // int32(2)
            steps[i] += int32(1)
""",
        lambda a: [_collatz(abs(start)) for start in a.tolist()],
    ),
    Case(
        """\
def triangle(A: float32[9], *, sums: float32[9], pairs: int64[()]):
    for i in range(9):
        for j in range(i):
            sums[i] += A[j]
            pairs[()] += cast(j, int64)
        for j in range(i % 1):
            pairs[()] = int64(0)
""",
        lambda a: (np.cumsum(a) - a, 84),
    ),
    Case(
        """\
def vectors(A: float32[3, 8], *, B: float32[3, 8]):
    for i in unrolled(3):
        low = A[i, ramp(0, 4)]
        B[i, ramp(0, 4)] = max(low, A[i, ramp(4, 4)]) * broadcast(2.0, 4)
        B[i, ramp(4, 4)] = pack(lane(low, 3), 0.0, 1.0, lane(low, 0)) + cast(ramp(i, 4), float32)
        B[i, ramp(1, 4)] = B[i, ramp(0, 4)]
""",
        lambda a: np.array(
            [[*(2 * np.maximum(r[:4], r[4:]))[[0, 0, 1, 2, 3]], i + 1, i + 3, r[0] + i + 3] for i, r in enumerate(a)]
        ),
    ),
    Case(
        """\
def stale(A: int32[()], *, B: int32[2]):
    if cast(B[0], index) < 1:
        B[0] = int32(3)
        B[1] = int32(7) if cast(B[0], index) < 1 else A[()]
        for i in range(cast(B[0], index)):
            B[0] += int32(1)
""",
        lambda a: [6, a],
    ),
    Case(
        """\
def overlapping(A: float32[8, 8], *, B: float32[4], C: float32[5], J: int32[5]):
    for k in range(8):
        for i in unrolled(8):
            B[i // 2] += A[k, i]
    with stage("running", vector_width=4):
        for i in range(4):
            C[i + 1] = C[i] + A[0, i]
    J[ramp(cast(J[0], index), 3)] = broadcast(int32(2), 3)
""",
        lambda a: (a.sum(0).reshape(4, 2).sum(1), [0, *a[0, :4].cumsum()], [2, 2, 2, 0, 0]),
    ),
    Case(
        """\
def pooled(A: uint8[4, 4], *, B: int16[2, 2]):
    T = alloc(uint8[4], "global")
    for x in range(4):
        T[x] = uint8(0)
        for r in range(4):
            T[x] = max(T[x], A[x // 2 * 2 + r // 2, x % 2 * 2 + r % 2])
    for i, j in grid(2, 2):
        B[i, j] = cast(T[i * 2 + j], int16)
""",
        lambda a: a.reshape(2, 2, 2, 2).max((1, 3)),
    ),
    Case(
        """\
def double(X: float32[6], *, Y: float32[6]):
    for i in range(6):
        Y[i] = X[i] * 2.0


def twice(A: float32[2, 3], *, B: float32[2, 3]):
    T = alloc(float32[6], "global")
    launch(double, A, T)
    launch(double, T, B)
""",
        lambda a: a * 4,
    ),
]

ON_CPU = [
    *ANYWHERE,
    Case(
        """\
@attributes(target="cpu", keys=("fast", "small"))
def packed(A: float32[16, 8], B: float32[8, 32], *, C: float32[16, 32]):
    P = alloc(float32[2, 8, 16], "global")
    for x in parallel(2, note="packing"):
        for y in range(8):
            for z in vectorized(16):
                P[x, y, z] = B[y, x * 16 + z]
    for i in parallel(16):
        for x in parallel(2):
            row = alloc(float32[8192], "global")
            row[ramp(0, 16)] = broadcast(0.0, 16)
            for k in unrolled(8):
                row[ramp(0, 16)] += broadcast(A[i, k], 16) * P[x, k, ramp(0, 16)]
            C[i, ramp(x * 16, 16)] = row[ramp(0, 16)]
""",
        np.matmul,
    ),
    Case(
        """\
def aliased(A: float32[4], *, B: float32[4]):
    for i in range(4):
        B[i] = A[i]
    for k in range(4):
        B[0] += B[k]
""",
        lambda a: [a.sum() + a[0], *a[1:]],
    ),
]

ON_GPU = [
    *(case._replace(text=case.text.replace("def ", '@attributes(target="cuda")\ndef ')) for case in ANYWHERE),
    Case(
        """\
def virtual(A: float32[16, 16], *, C: float32[16, 16]):
    for b in bind(4, "blockIdx.x"):
        for t in bind(2, "threadIdx.x"):
            for v in bind(2, "vthread.x"):
                row = b * 4 + t * 2 + v
                B = alloc(float32[16], "local")
                for j in range(16):
                    B[j] = A[row, j] + 1.0
                for j in range(16):
                    C[row, j] = B[15 - j] * 2.0
""",
        lambda a: (a[:, ::-1] + 1) * 2,
    ),
    Case(
        """\
def transposed(A: float32[8, 12], *, B: float32[12, 8]):
    for p in bind(3, "blockIdx.x"):
        for q in bind(2, "blockIdx.y"):
            tile = alloc(float32[4, 4], "local")
            for x in bind(4, "threadIdx.x"):
                for y in bind(4, "threadIdx.y", note="any"):
                    with stage("own element"):
                        tile[y, x] = A[q * 4 + y, p * 4 + x]
            tile[0, 0] += 100.0
            for y in bind(4, "threadIdx.y"):
                for x in bind(4, "threadIdx.x"):
                    B[p * 4 + y, q * 4 + x] = tile[x, y]
""",
        lambda a: a.T + np.kron(np.ones((3, 2)), np.pad([[100]], (0, 3))),
    ),
    Case(
        """\
def reversed_rows(A: float32[3, 40], *, B: float32[3, 40]):
    for t in bind(40, "threadIdx.x"):
        for i in range(3):
            row = alloc(float32[2, 20], "shared")
            with stage("fetch", vector_width=4):
                for x, y in grid(2, 20):
                    row[x, y] = A[i, x * 20 + y]
            B[i, t] = row[1 - t // 20, 19 - t % 20]
""",
        lambda a: a[:, ::-1],
    ),
    Case(
        """\
def dependent_fills(A: float32[4], *, B: float32[8]):
    for b in bind(1, "blockIdx.x"):
        S = alloc(float32[8], "shared")
        U = alloc(float32[8], "shared")
        with stage("zero"):
            for x in range(8):
                S[x] = 0.0
        with stage("copy"):
            for x in range(4):
                S[x + 1] = A[x]
        with stage("reverse"):
            for x in range(8):
                U[x] = S[7 - x]
        for k in range(2):
            with stage("last wins"):
                for x in range(2):
                    U[x * (1 - k)] = A[x]
        for t in bind(8, "threadIdx.x"):
            B[t] = U[t]
""",
        lambda a: [a[1], a[1], 0, *a[::-1], 0],
    ),
    Case(
        """\
def persistent(A: float32[300, 2, 8], *, B: float32[300, 2, 8]):
    for b in bind(300, "blockIdx.x", blocks_per_sm=1):
        for v in bind(2, "vthread.x"):
            S = alloc(float32[8], "shared")
            for t in bind(8, "threadIdx.x"):
                S[t] = A[b, v, t]
            for t in bind(8, "threadIdx.x"):
                B[b, v, t] = S[7 - t]
""",
        lambda a: a[..., ::-1],
    ),
    Case(
        """\
def last_greatest(A: float32[5, 96], *, place: int32[5], total: float32[5]):
    for i in range(5):
        for t in bind(96, "threadIdx.x"):
            best = alloc(float32[2], "local")
            at = alloc(int32[()], "local")
            best[0] = A[i, t]
            best[1] = A[i, t]
            at[()] = cast(t, int32)
            all_reduce(at[()], best[0], over=t, by=reducer(lambda m, a, n, b: (m if b < a or a == b and n < m else n, \
max(a, b)), identity=(int32(-1), float32("-inf"))))
            all_reduce(best[1], over=t, by=reducer(lambda a, b: a + b, identity=0.0))
            if t == 95:
                place[i] = at[()]
                total[i] = best[1]
""",
        lambda a: (95 - a[:, ::-1].argmax(1), a.sum(1)),
    ),
    Case(
        """\
def both_ways(A: int64[6, 12], *, B: int64[6, 12]):
    for y in bind(6, "threadIdx.y"):
        for x in bind(12, "threadIdx.x"):
            S = alloc(int64[2], "local")
            S[0] = A[y, x]
            S[1] = A[y, x]
            all_reduce(S[0], over=y, by=reducer(lambda a, b: a + b, identity=int64(0)))
            all_reduce(S[1], over=x, by=reducer(lambda a, b: max(a, b), identity=int64(-9)))
            B[y, x] = S[0] * S[1]
""",
        lambda a: a.sum(0) * a.max(1, keepdims=True),
    ),
]
