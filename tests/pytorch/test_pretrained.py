import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.xdist_group("pretrained")  # importing transformers takes seconds
MODEL = "distilbert/distilgpt2"


@pytest.mark.filterwarnings("error::metasched.TuningWarning")
def test_a_pretrained_model_generates_eagers_tokens(torch, untuned, calls):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"needs {MODEL} from the Hugging Face Hub: {error}")
    prompt = tokenizer("The river runs past the old mill, and", return_tensors="pt")
    keywords = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**prompt, **keywords)
    model.forward = torch.compile(model.forward, backend="metasched", options={"db": None})
    found = model.generate(**prompt, **keywords)
    assert found.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-3)
    # Each layer has four products, for each token.
    assert sum("gemm" in name for name in calls) >= 4 * model.config.n_layer * len(found.logits)


def test_the_example_prints_both_texts_and_speeds(torch, untuned, tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", "--model", MODEL, "--tokens", "5", "--report", "token.html"])
    try:
        runpy.run_path(str(Path(__file__).parents[2] / "examples/generate_text.py"), run_name="__main__")
    except OSError as error:
        pytest.skip(f"needs {MODEL} from the Hugging Face Hub: {error}")
    eager, ours = re.findall(r"\w+: [\d,.]+ tokens a second\n(.*)", capsys.readouterr().out)
    assert (eager == ours or torch.cuda.is_available()) and "gemm m=1" in (tmp_path / "token.html").read_text()
