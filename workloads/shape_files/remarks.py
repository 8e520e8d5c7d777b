"""Tells what may be passed over (labels, notes, measurements, totals) from what may change a workload."""

import re
from collections.abc import Collection
from functools import lru_cache

from metasched.workloads.shape_files.cells import NOTHING


def _any_of(words: str, end: str = r"(?![a-z\d])") -> re.Pattern[str]:
    """Finds one of the patterns, which spaces divide, as a whole word."""
    return re.compile(rf"(?<![a-z\d])({'|'.join(words.split())}){end}")


# A name with one of these words is that of a note, a measurement, or a choice of the kernel that was measured.
_REMARK = _any_of(
    r"notes? comments? remarks? desc description times?(?!\ssteps?) timings? runtime latency duration elapsed"
    r" [mnuµμ]s [mnu]secs? secs? (milli|micro|nano)?seconds cycles \w*flops? [gt]ops [kmgt]i?b(ps)? bandwidth"
    r" bw throughput speedup efficiency utili[sz]ation occupancy intensity perf err errors? [ar]tol mclk sclk"
    r" (avg|median)\sfreq cta cluster warps? stages inst tile raster swizzle\ssize split\s?k stagger algo algorithm"
    r" (block|group)\s(size\s)?[mnk] op\sclass (min|max)\scc pdl rotating timer aux\stype cu\snum"
)
# Otherwise, one with such a word speaks of the workload.
_SETTING = _any_of(
    r"batch\w* \w*dtypes? datatype precision bits layouts? format major order trans(pos\w*)? bias dir direction"
    r" depth strides? pad\w* dilat\w* scal(e|es|ing) groups? spars\w* density quant\w* epilog\w* activation fus\w*"
    r" post\s?ops? residual alpha beta dropout mask causal elem\w* shapes? dims?"
)
# Otherwise, one that ends so is a label.
_LABEL = _any_of(
    r"name label title id idx index problem case test set suite tags? category model network"
    r" net layer module block stage source origin app application owner authors? user date timestamp year version"
    r" commit url link file schema priority rank status disposition passed verified provider library lib libtype"
    r" backend solution solidx device gpu cpu gfx arch cus host hardware iters iterations warmup reps runs seed"
    r" flush initialization bytes memory stddev score percent pct share cost"
    r" unnamed\s\d+ ^((layer|case|row|line)\s)?(no|nr|number) ^(row|line|mean|avg|median|min|max|std)",
    end="$",
)
_SETTING_IN_TEXT = _any_of(
    r"(c?f|fp|bf|tf|b?float|u?int|[isu]|mxfp|nvfp|nf)(4|8|16|32|64) f?e\dm\d\w* w\d+a\d+ half double float complex"
    r" n?c?d?hwc?n? (row|col|column).?major channels.(first|last) [nt][nt] \w*transpos\w* deconv\w* depthwise"
    r" conv[13]d \w*pool\w* grouped batched \w*sparse\w* sp(ge)?mm [dcz]gemm [sdcz]?(sy|he|tr)(r2?k|[ms]m) causal"
    r" backward bwd bprop [dw]grad wrw bias residual relu\d? gelu silu swish swiglu sigmoid tanh"
    r" per.(tensor|row|token|channel) (row|block)wise"
)
_SETTING_AS_CELL = re.compile(r"true|false|yes|no|on|off|[a-z]|row|col|column|same|valid|[-+\d\s.,:;x×()\[\]{}…]+")
_FRACTION = re.compile(r"[-+]?\d*[.,]0*[1-9]\d*(e[-+]?\d+)?|[\d.,]+\s?(%|[mnuµμ]?s)|\d{4}-\d\d-\d\d.*")

_TOTAL = re.compile(r"(.{,80} )?((sub-?)?totals?|totale|summe|gesamt|合计|总计|合計)( ?:| ?\(.*\))?", re.I)
_SUMMARY = re.compile(r"(sum|Σ|average|avg|mean|geomean|median|overall)( ?:| ?\(.*\))?|totals? .*", re.I)


def _words(column: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", column).lower()))


@lru_cache(maxsize=4096)
def is_remark(column: str) -> bool:
    """Whether the name alone shows that the column leaves the workload as it is."""
    return is_label(column) or bool(_REMARK.search(_words(column)))


def is_label(column: str) -> bool:
    words = _words(column)
    return not words or bool(_LABEL.search(words) and not _SETTING.search(words))


def names_setting(text: str) -> bool:
    """Whether it has a word such as `fp16`, `nchw` or `backward`."""
    return bool(_SETTING_IN_TEXT.search(text.lower()))


def suspect(column: str, cells: Collection[str]) -> str | None:
    """The first cell that may change a workload, in a column of unknown name. Only text and measurements cannot."""
    filled = [cell for cell in cells if cell.lower() not in NOTHING]
    if _SETTING.search(_words(column)):
        return next(iter(filled), None)
    is_measured = any(_FRACTION.fullmatch(cell.lower()) for cell in filled)
    suspects = (x for x in filled if names_setting(x) or (not is_measured and _SETTING_AS_CELL.fullmatch(x.lower())))
    return next(suspects, None)


def is_total(label: str) -> bool:
    return bool(_TOTAL.fullmatch(label))


def is_summary(label: str) -> bool:
    """Such a label may be a total's, or a workload's."""
    return bool(_SUMMARY.fullmatch(label))
