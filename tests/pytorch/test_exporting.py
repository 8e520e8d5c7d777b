"""C programs run exported models, with no Python and no PyTorch, and agree with eager."""

import copy
import json
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
from safetensors.torch import load_file, save_file  # noqa: E402
from torch import nn  # noqa: E402

import metasched as ms  # noqa: E402
from tests.export.support import run  # noqa: E402
from tests.pytorch.support import MLP, ConvNet, assert_agree, used  # noqa: E402

QUIET = {"db": None, "report": None}
_TYPES = {torch.float32: "float*", torch.int64: "int64_t*"}


def program_for(folder, x, y):
    macros = {"IN_BYTES": x.nbytes, "OUT_BYTES": y.nbytes}
    macros |= {"IN_TYPE": _TYPES.get(x.dtype, "void*"), "OUT_TYPE": _TYPES.get(y.dtype, "void*")}
    compiler = ["nvcc", "-DON_GPU"] if x.is_cuda else ["cc", "-Wall", "-Werror"]
    source, defined = Path(__file__).with_name("model_user.c"), (f"-D{key}={value}" for key, value in macros.items())
    run(*compiler, *defined, source, "-I.", "-L.", "-lnet", "-o", "user", folder=folder)

    def call(inputs, weights="net.safetensors"):
        """The results, or the message of a failure."""
        for step, each in enumerate(inputs):
            each.cpu().contiguous().view(torch.uint8).numpy().tofile(folder / f"input{step}")
        if failure := run("./user", weights, len(inputs), folder=folder, LD_LIBRARY_PATH="."):
            return failure
        files = (bytearray((folder / f"output{step}").read_bytes()) for step in range(len(inputs)))
        return [torch.frombuffer(data, dtype=y.dtype).view(y.shape).to(y.device) for data in files]

    return call


@torch.no_grad()
def assert_c_agrees(model, inputs, folder, limit=2e-5, **options):
    """Eager runs afterwards, and so also shows that the export has left the model's state as it was."""
    ms.pytorch.export(model, inputs[:1], folder, "net", **QUIET, **options)
    expected = [model(x).contiguous() for x in inputs]
    call = program_for(folder, inputs[0], expected[0])
    assert_agree(call(inputs), expected, limit)
    return call


class Decoder(nn.Module):
    """One token of a Llama with a static cache, whose tensors are no buffers of the module."""

    def __init__(self, width, device, dtype):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": 96, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1)
        self.model = transformers.LlamaForCausalLM(config).to(device, dtype).eval()
        self.cache = transformers.StaticCache(config, 16)
        with torch.no_grad():
            self(torch.tensor([[5, 7]], device=device))

    def forward(self, token):
        return self.model(token, past_key_values=self.cache).logits


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_network_of_convolutions(layout, tmp_path, untuned):
    assert_c_agrees(ConvNet().eval().to(memory_format=layout), list(torch.randn(2, 2, 3, 10, 10)), tmp_path)


def test_a_decode_step_keeps_its_cache_and_checks_its_token(tmp_path, untuned):
    tokens = list(torch.randint(96, (5, 1, 1)))
    call = assert_c_agrees(Decoder(32, "cpu", torch.float32), tokens, tmp_path, 1e-4)
    assert call([torch.tensor([[96]])]) == "status 3: a call was refused: index out of range\n"
    assert "These are its state" in (tmp_path / "net.h").read_text()


@pytest.mark.gpu
def test_resnet_18_on_a_gpu(tmp_path):
    model = (
        used(pytest.importorskip("torchvision").models.resnet18()).eval().to("cuda", memory_format=torch.channels_last)
    )
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.weight.data /= 2  # which keeps half precision in range
    assert_c_agrees(model.half(), list(torch.randn(2, 4, 3, 224, 224).cuda().half()), tmp_path, 5e-3, trials=0)


@pytest.mark.gpu
def test_a_decode_step_on_a_gpu(tmp_path):
    tokens = list(torch.randint(96, (5, 1, 1)).cuda())
    assert_c_agrees(Decoder(256, "cuda", torch.float16), tokens, tmp_path, 2e-2, trials=0)


def test_other_weights_load_and_bad_ones_are_named(tmp_path, untuned):
    model, other, inputs = MLP(), MLP(), list(torch.randn(1, 3, 16))
    call, weights = assert_c_agrees(model, inputs, tmp_path), other.state_dict()
    assert load_file(tmp_path / "net.safetensors").keys() == weights.keys()

    def from_file(tensors, change=lambda data: data):
        save_file(tensors, path := tmp_path / "other", {"note": 'no "up.bias":{ here'})
        path.write_bytes(change(path.read_bytes()))
        return call(inputs, "other")

    def indented(data):
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(json.loads(data[8:end]), indent=2, sort_keys=True).encode()
        return len(header).to_bytes(8, "little") + header + data[end:]

    more = weights | {'a "up.bias': torch.ones(2), "unused": torch.ones(3)}
    for found in from_file(weights), from_file(more, indented):
        assert_agree(found, [other(inputs[0]).detach()])
    assert 'has no tensor "up.bias"' in from_file({key: x for key, x in more.items() if key != "up.bias"})
    assert '"up.bias" must have "dtype":"F32" and "shape":[32]' in from_file(
        weights | {"up.bias": torch.ones(32).int()}
    )
    assert '"up.weight" must have' in from_file(weights | {"up.weight": torch.ones(16, 32)})
    assert "is cut short" in from_file(weights, lambda data: data[:-1])
    for change in (lambda data: data[:20], lambda _: b"", lambda _: b"version https://git-lfs\n"):
        assert "status 1: other is not a whole safetensors file" in from_file(weights, change)
    assert "absent cannot be read: No such file" in call(inputs, "absent")


def test_results_are_dense_and_an_export_replaces_only_its_own_files(tmp_path, untuned):
    model, inputs = MLP(), list(torch.randn(1, 3, 16))

    def transposed(x):
        return model(x).T[1:] * torch.tensor([1.0, 2.0, 3.0])

    for _ in range(2):
        assert_c_agrees(transposed, inputs, tmp_path)
    with pytest.raises(ms.ArgumentError, match="not from an export of MLP"):
        ms.pytorch.export(model, inputs, tmp_path, "net", **QUIET)
    save_file(model.state_dict(), tmp_path / "own.safetensors")
    with pytest.raises(ms.ArgumentError, match=r"own\.safetensors is not an export, and would be lost"):
        ms.pytorch.export(model, inputs, tmp_path, "own", **QUIET)


class Remembering(nn.Module):
    def forward(self, x):
        self.last = x * 2
        return x + 1


@pytest.mark.parametrize(
    ("model", "name", "options", "message"),
    [
        (lambda x: x.topk(2).values + torch.rand(2), "net", {}, "no kernel serves topk × 1, rand × 1"),
        (lambda x: x * 2 if x.sum() > 0 else -x, "net", {}, "it is not one graph"),
        (lambda x: (x * 2, x[1:]), "net", {}, "it returns an input, a weight, or a view of one"),
        (Remembering(), "net", {}, "keeps a result in a Python object"),
        (torch.relu, "shm", {}, "'shm' cannot name a C function"),
        (torch.relu, "net", {"origins": ["cublas"]}, "cuBLAS cannot be exported"),
        (torch.relu, "net", {"second": 5}, "unknown option"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(model, name, options, message, tmp_path, untuned):
    with pytest.raises(ms.ArgumentError, match=message):
        ms.pytorch.export(copy.deepcopy(model), [torch.ones(4)], tmp_path, name, **QUIET, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("names", [("net", "net_open"), ("net_model", "net")])
def test_a_name_may_not_be_one_of_another_models_functions(names, tmp_path, untuned):
    ms.pytorch.export(MLP(), [torch.ones(3, 16)], tmp_path, names[0], **QUIET)
    with pytest.raises(ms.ArgumentError, match=f"{names[1]} clashes with the export {names[0]}"):
        ms.pytorch.export(MLP(), [torch.ones(3, 16)], tmp_path, names[1], **QUIET)
