import pytest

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
