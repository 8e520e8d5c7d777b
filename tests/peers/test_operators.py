import numpy as np
import pytest

import metasched as ms
from metasched.cli.spec import read_workload
from metasched.runners.check import random_inputs

IMAGE = "conv2d n=2 h=7 w=6 c=4 k=6 kernel=3x2"


@pytest.mark.parametrize(
    "words",
    [
        "gemm m=5 n=6 k=7 layout=tn epilogue=bias+silu+mul_residual+gelu_tanh",
        "gemm m=5 n=6 k=7 batch=2 layout=nt epilogue=bias+hardswish+add_residual+sigmoid shared_b=true",
        "gemm m=5 n=6 k=7 epilogue=bias+gelu bias_shape=full",
        "gemm m=5 n=6 k=7 dtype=int8 epilogue=bias+relu",
        "scaled_gemm m=5 n=6 k=7 out_dtype=float32 epilogue=bias+relu",
        "scaled_gemm m=5 n=6 k=7 out_dtype=float32 scales=row layout=tn",
        "scaled_gemm m=5 n=200 k=300 out_dtype=float32 scales=block dtype=float8_e5m2 epilogue=bias",
        f"{IMAGE} stride=2x1 padding=1x0 groups=2 epilogue=bias+add_residual+relu",
        f"{IMAGE} layout=nchw dilation=2 epilogue=relu+bias+mul_residual residual_shape=row",
        f"{IMAGE} layout=nhwc_hwio epilogue=bias bias_shape=row",
        "attention heads=4 kv_heads=2 q_len=5 kv_len=9 head_dim=8 value_dim=4 causal=1 window=3 softcap=2",
        "attention batch=2 heads=2 q_len=5 head_dim=8 scale=0.3",
        "max_pool2d n=1 h=7 w=6 c=3 kernel=3 stride=2 padding=1",
        "avg_pool2d n=1 h=7 w=6 c=3 kernel=3 stride=2 padding=1",
        *(f"{op} m=3 n=10" for op in ("softmax", "layer_norm", "rms_norm")),
        *("GMM:0", "C1D:0", "GRP:1", "DIL:1", "DEP:3", "T2D:3", "CAP:3", "CBR:2", "NRM:0", "TBG:0"),
    ],
)
def test_the_eager_peer_computes_the_workload(torch, words):
    from metasched.peers.operators import peers_of

    description = read_workload([words])
    inputs, (peer, *_) = random_inputs(description.workload), peers_of(description.op, description.parameters).values()
    found = peer.result(peer.call(*peer.prepare(*(torch.from_numpy(array.astype(float)) for array in inputs))))
    np.testing.assert_allclose(found.numpy(), ms.reference(description.workload, *inputs), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("keys", ["dtype=float16 out_dtype=float32", "dtype=uint8", "dtype=int8 batch=2"])
def test_other_work_is_no_peer(torch, keys):
    from metasched.peers.operators import peers_of

    description = read_workload([f"gemm m=8 n=8 k=8 {keys}"])
    assert not peers_of(description.op, description.parameters)
