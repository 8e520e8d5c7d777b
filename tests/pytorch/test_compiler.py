import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402

import metasched as ms  # noqa: E402
from tests.pytorch.support import MLP, ConvNet, assert_agree, compiled, steps, with_gradients, without_copies  # noqa: E402
from tests.support import stored  # noqa: E402

pytestmark = pytest.mark.usefixtures("warm_workers")

MODELS = {"convolutions": (ConvNet, (4, 3, 10, 10)), "mlp": (MLP, (4, 6, 16))}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_a_network_trains_as_in_eager_and_a_second_run_tunes_nothing(name, device, db, calls):
    kind, shape = MODELS[name]
    model, inputs = kind().to(device), [torch.randn(shape, device=device, requires_grad=True)]
    expected, measured = with_gradients(model, inputs, model.parameters()), []
    for is_first in True, False:
        torch.compiler.reset()
        calls.clear()
        ours, reports = compiled(model, db=db, trials=1, origins=["generated"])
        assert_agree(with_gradients(ours, inputs, model.parameters()), expected, 1e-4)
        assert [each.graph for each in reports] == ["forward", "backward"]
        assert len(without_copies(calls)) == len(steps(reports)) >= 7
        assert [bool(each.tuned) for each in reports] == [is_first] * 2
        assert not any(call.startswith(("mm", "addmm", "convolution")) for each in reports for call in each.left)
        measured.append(len(stored(db)))
    assert measured[0] == measured[1] > 0


@pytest.mark.parametrize("device", DEVICES)
def test_inference_fuses_norms_and_residuals_and_sees_new_weights(device, db):
    model, x = ConvNet().eval().to(device), torch.randn(4, 3, 10, 10, device=device)
    ours, reports = compiled(model, db=db, trials=1, origins=["generated"])
    with torch.no_grad():
        assert_agree(ours(x), model(x))
        for tensor in model.block[0].weight, model.block[1].running_var:
            tensor.data.mul_(2)
        assert_agree(ours(x), model(x))
    assert steps(reports).count("scales_and_shifts") == 2
    assert [step for step in steps(reports) if step != "scales_and_shifts"] == [
        "conv2d scale_and_shift+relu",
        "max_pool2d_with_indices",
        "conv2d scale_and_shift+add+relu",
        "mean",
        "gemm bias",
    ]
    assert not reports[0].left and "1 × " in str(reports[0]) and "left to PyTorch: nothing" in reports[0].summary


@pytest.mark.parametrize("trains", [False, True])
def test_images_change_their_layout_once(untuned, calls, trains):
    def network(x, w):
        for _ in range(3):
            x = F.group_norm(F.conv2d(x, w, padding=1), 2)
        return x

    ours, _ = compiled(network)
    inputs = [torch.randn(shape, requires_grad=trains) for shape in ((2, 4, 9, 9), (4, 4, 3, 3))]
    run = (lambda f: with_gradients(f, inputs, ())) if trains else (lambda f: f(*inputs))
    assert_agree(run(ours), run(network), 1e-4)
    # The last norm stores in eager's order. The backward graph copies the input again, and the input's gradient.
    assert sum(name.startswith("copy") and "81" in name for name in calls) == (3 if trains else 1)


@pytest.mark.parametrize("name", MODELS)
def test_a_dynamic_batch_is_tuned_once(name, untuned, calls):
    kind, (_, *shape) = MODELS[name]
    model = kind().eval()
    ours, reports = compiled(model, samples=[12])
    for batch in 2, 3, 5, 12, 15:  # from 16, PyTorch traces a convolution on a CPU again
        torch._dynamo.mark_dynamic(x := torch.randn(batch, *shape), 0)
        calls.clear()
        with torch.no_grad():
            assert_agree(ours(x), model(x))
        assert sum(not name.startswith("scales_and_shifts") for name in calls) >= 3
    assert len(reports) == 1 and reports[0].tuned == len(reports[0].taken) >= 6


@pytest.mark.parametrize("name", MODELS)
def test_gradients_with_every_size_dynamic(name, untuned, calls):
    kind, (batch, length, *rest) = MODELS[name]
    model = kind()
    ours, reports = compiled(model, dynamic=True)
    others = [(5, length, *rest), (batch, 3, 9, 9) if kind is ConvNet else (3, 7, 16)]
    for shape in (batch, length, *rest), *others:
        inputs = [torch.randn(shape, requires_grad=True)]
        calls.clear()
        assert_agree(*(with_gradients(each, inputs, model.parameters()) for each in (ours, model)), 1e-4)
        assert len(calls) >= 7 and all(report.taken for report in reports)
        # An older PyTorch may compile again for the smaller images, whatever the backend.
        assert len(reports) == 2 or torch.__version__ < "2.13"


def test_attention_over_a_growing_cache_runs_its_kernel_at_every_length(untuned, calls):
    def attend(q, k, v, old_k, old_v):
        k, v = torch.cat([old_k, k], 2), torch.cat([old_v, v], 2)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True), k, v

    ours, reports = compiled(attend)
    for new, old in (5, 9), (2, 3), (40, 77):
        inputs = [torch.randn(1, heads, n, 16) for heads, n in ((4, new), (2, new), (2, new), (2, old), (2, old))]
        for each in inputs:
            torch._dynamo.mark_dynamic(each, 2)
        calls.clear()
        assert_agree(ours(*inputs), attend(*inputs))
        assert len(reports) == 1 and any("attention" in name for name in calls)


DYNAMIC = {
    "a bias whose size is equal only by a guard": (
        lambda x, w, b: F.linear(x, w[::2], b[::2]),
        [[(3, 7), (10, 7), (9,)]],
    ),
    "a long stride": (
        lambda x, w, v: F.conv1d(F.conv1d(x, w, stride=320), v),
        [[(2, 1, length), (4, 1, 400), (4, 4, 3)] for length in (16000, 17000)],
    ),
    "a long view": (lambda x, w: F.conv1d(x, w).view(2, x.shape[-1] // 2048, -1).relu(), [[(2, 3, 8192), (4, 3, 1)]]),
    "groups": (lambda x, w: F.conv2d(x, w, groups=x.shape[1]), [[(2, c, 5, 5), (c, 1, 3, 3)] for c in (4, 6)]),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_sizes_that_are_expressions(name, untuned):
    function, all_shapes = DYNAMIC[name]
    ours, _ = compiled(function, dynamic=True)
    for inputs in (list(map(torch.randn, shapes)) for shapes in all_shapes):
        assert_agree(ours(*inputs), function(*inputs))


@pytest.mark.filterwarnings("error::metasched.TuningWarning")
@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: F.adaptive_avg_pool2d(x, 3), [(12, 13), (11, 14), (6, 8)]),  # the longest window moves
        (lambda x: F.adaptive_max_pool2d(x, 3), [(12, 13), (11, 14), (6, 8)]),
        (lambda x: F.conv2d(x, torch.ones(4, 4, 3, 3).cumsum(3), None, 2, 1), [(2, 11), (2, 8)]),
    ],
)
def test_windows_are_right_at_other_pixels_than_the_first(function, sizes, untuned):
    ours, _ = compiled(function)
    for pixels in sizes:
        torch._dynamo.maybe_mark_dynamic(x := torch.randn(2, 4, *pixels, requires_grad=True), [0, 2, 3])
        assert_agree(*(with_gradients(each, [x], []) for each in (ours, function)))


def test_training_under_autocast(untuned, calls):
    model, inputs = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.LayerNorm(8)), [torch.randn(4, 6)]
    function = torch.autocast("cpu")(model)
    assert_agree(
        *(with_gradients(f, inputs, model.parameters()) for f in (compiled(lambda x: function(x))[0], function)), 3e-2
    )
    assert calls


def test_a_result_can_be_written_to(untuned):
    x, w = torch.randn(2, 3, 4, requires_grad=True), torch.randn(5, 4)
    ours, _ = compiled(lambda x: F.linear(x, w).neg())
    assert_agree(*(with_gradients(lambda x, f=f: f(x).mul_(2), [x], ()) for f in (ours, lambda x: -F.linear(x, w))))


def test_equal_results_stay_separate_and_random_ones_differ(untuned):
    ours, _ = compiled(lambda a: (a @ a, a @ a, torch.rand_like(a) - torch.rand_like(a)))
    first, second, noise = ours(torch.randn(4, 4))
    parts = compiled(lambda a: [(a @ a).unsafe_chunk(2)[0] for _ in range(2)])[0](first)
    assert parts[0].data_ptr() != parts[1].data_ptr()
    assert first.data_ptr() != second.data_ptr() and noise.any()


def rounded_by_autocast():
    with torch.autocast("cpu"):
        column = torch.full((5, 1), 1.001) + (torch.arange(5) > 2)[:, None] * 0.5
        return (column @ column[:1] > 1).view(5)


def written_to():
    mask = torch.arange(5) >= 0
    mask[1:][0] = False
    return mask


@pytest.mark.parametrize(
    ("mask", "is_dropped"),
    [
        (lambda: torch.arange(5) >= 0, True),
        (lambda: torch.arange(5) * 0.0, True),
        (lambda: torch.arange(5) >= 2, False),
        (lambda: torch.arange(5) + torch.rand(5) >= 1e-9, False),
        (lambda: torch.arange(5) <= torch.arange(5)[:, None], True),
        (lambda: torch.arange(5) <= torch.arange(5)[:, None] + 1, False),
        (lambda: torch.arange(5) >= torch.arange(5)[:, None], False),
        (written_to, False),
        (rounded_by_autocast, False),
    ],
)
def test_only_a_constant_mask_that_hides_nothing_or_is_causal_is_dropped(mask, is_dropped, untuned):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, mask().expand(5, 5))

    ours, reports = compiled(attend)
    assert_agree(ours(x := torch.randn(1, 2, 5, 8)), attend(x))
    assert ("arange" not in str([*reports[0].left, *steps(reports)])) == is_dropped


@pytest.mark.parametrize("write", [None, lambda x: x[3:].zero_(), lambda x: x.data.neg_()])
def test_a_causal_mask_is_known_though_others_read_its_positions(write, untuned):
    def attend(x):
        positions = torch.arange(5)
        if write:
            write(positions)
        return F.scaled_dot_product_attention(x * positions[:, None], x, x, positions <= positions[:, None])

    ours, reports = compiled(attend)
    assert_agree(ours(x := torch.randn(1, 2, 5, 8)), attend(x))
    assert any("le" in name.split("+") for name in steps(reports)) == bool(write)


def test_sizes_that_depend_on_data_are_left(untuned):
    def function(x, w):
        return x[x[:, 0] > 0] @ w

    ours, reports = compiled(function)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_agree(ours(x := torch.randn(9, 4), w := torch.randn(4, 3)), function(x, w))
    assert "mm (a size depends on data)" in reports[0].left


def test_views_that_depend_on_data_stay_outside_pieces(untuned):
    def function(x, place):
        torch._check((row := place.item()) >= 0)
        torch._check(row < 9)
        return x[x[:, 0] > -9][0].exp(), (x * 3)[row].sin()

    ours, reports = compiled(function)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        for row in 0, 5, 8:
            assert_agree(ours(x := torch.randn(9, 4), place := torch.tensor(row)), function(x, place))
    assert {"exp", "mul", "sin"} <= set(steps(reports))


def test_a_piece_with_no_kernel_is_left_with_a_warning():
    ours, reports = compiled(lambda a: a @ a, origins=["cublas"])
    with pytest.warns(ms.TuningWarning, match="cublas cannot compute"):
        assert_agree(ours(a := torch.randn(4, 4)), a @ a)
    assert reports[0].left == {"mm (no kernel was found)": 1}


def test_it_reports_on_standard_error_by_default(untuned, capsys):
    torch.compile(lambda a: (a @ a).acos(), backend="metasched", options={"db": None})(torch.randn(4, 4))
    assert "1 kernel for 1 use, 1 tuned now; left to PyTorch: acos × 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"options": {"second": 1}}, "did you mean 'seconds'"),
        ({"options": {"seconds": -1}}, "seconds must be"),
        ({"options": {"samples": [0]}}, "samples must be"),
        ({"options": {"report": True}}, "report must be"),
        ({"options": {"db": 5}}, "expected a path"),
        ({"options": {"db": "no/such/folder.db"}}, "does not exist"),
        ({"options": {"db": __file__}}, "not a database"),
        ({"mode": "max_autotune"}, "did you mean 'max-autotune'"),
    ],
)
def test_bad_options_are_named(keywords, cause):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=cause):
        torch.compile(lambda a: a @ a, backend="metasched", **keywords)(torch.randn(4, 4))
