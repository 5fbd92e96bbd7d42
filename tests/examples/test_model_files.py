"""Reading and writing Hugging Face's files. `transformers_logits.json` has that library's results.

They are from transformers 5.27.1: the logits of token 7, for `TOKENS` and each model in `MODELS`.
"""

import json
import zlib

import jax
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, models

from examples import gpt2, llama
from tests.helpers import ROOT, assert_close, assert_same_bits

pytestmark = pytest.mark.usefixtures("broadcasting")
TOKENS = np.array([[3, 1, 4, 1, 5, 9, 2, 6]])
LLAMA = {
    "model_type": "llama",
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "rope_theta": 100.0,
    "tie_word_embeddings": True,
}
GPT2 = {"model_type": "gpt2"} | gpt2.Config(16, 16, 32, 1, 2)._asdict()
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 32}
# The settings, and which of the table and the head are stored.
MODELS = {
    "tied": (LLAMA, "table"),
    "tied, with another head": (LLAMA, "table head"),
    "tied, with only a head": (LLAMA, "head"),
    "linear": (LLAMA | {"rope_parameters": {"type": "linear", "factor": 4.0}}, "table"),
    "old linear": (LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}}, "table"),
    "default": (LLAMA | {"rope_scaling": {"rope_type": "default"}}, "table"),
    "llama3": (LLAMA | {"rope_scaling": LLAMA3 | SHORT}, "table"),
    "new llama3": (LLAMA | {"rope_parameters": LLAMA3 | SHORT | {"rope_theta": 50.0}}, "table"),
    "gpt2 n_inner": (GPT2 | {"n_inner": 48}, "table"),
    "gpt2 tanh": (GPT2 | {"activation_function": "gelu_pytorch_tanh"}, "table"),
    "gpt2 fast": (GPT2 | {"activation_function": "gelu_fast"}, "table"),
    "gpt2, with another head": (GPT2, "table head"),
    "gpt2, with only a head": (GPT2, "head"),
}


def write(folder, settings, stored="table"):
    family = llama if settings["model_type"] == "llama" else gpt2
    fields = {key: settings[key] for key in family.Config._fields if key in settings}
    config = family.Config(**fields | {"tie_word_embeddings": False})
    tensors = {}
    for path, shape in jax.tree.leaves_with_path(family.shapes(config), lambda x: type(x) is tuple):
        for name in family.stored_names([key.key for key in path], config):
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            tensors[name] = np.float32(rng.normal(0, 0.5, shape[len(path) - 1 :]))
    for word, name in (("table", family.TABLE), ("head", family.HEAD)):
        if word not in stored:
            del tensors[name]
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(folder / "tokenizer.json"))
    return str(folder)


def logits(model):
    params, config = model.weights(), model.config
    if model.family.TABLE == gpt2.TABLE:
        return jax.jit(gpt2.logits, static_argnums=2)(params, TOKENS, config)[0, :, 7]
    states = jax.jit(llama.hidden_states, static_argnums=2)(params, np.c_[TOKENS, 0], config)
    return llama.logits(params, states, config)[0, :, 7]


@pytest.fixture
def open_model(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import model_files

    return model_files.open_model


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_and_its_export_have_the_logits_of_transformers(name, open_model, tmp_path):
    expected = json.loads((ROOT / "tests/examples/transformers_logits.json").read_text())[name]
    source = open_model(write(tmp_path / "source", *MODELS[name]))
    source.export(jax.tree.leaves_with_path(source.weights()), tmp_path / "copy")
    for model in (source, open_model(str(tmp_path / "copy"))):
        assert_close(logits(model), np.array(expected), atol=1e-4)
    exported = json.loads((tmp_path / "copy/config.json").read_text())
    assert exported["tie_word_embeddings"] == ("another" not in name)


def test_a_stored_head_that_equals_the_table_stays_tied(open_model, tmp_path):
    folder, file = write(tmp_path, LLAMA), tmp_path / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file(tensors | {llama.HEAD: tensors[llama.TABLE].copy()}, file)
    assert "lm_head" not in open_model(folder).weights()


@pytest.mark.parametrize("settings", [LLAMA, GPT2])
def test_an_export_keeps_strided_leaves_and_further_templates(settings, open_model, tmp_path):
    source = open_model(write(tmp_path / "source", settings))
    template = "additional_chat_templates/tools.jinja"
    (source.folder / template).parent.mkdir()
    (source.folder / template).write_text("{{ tools }}")
    strided = jax.tree.map(np.asfortranarray, source.weights())
    source.export(jax.tree.leaves_with_path(strided), tmp_path / "copy")
    assert_same_bits(open_model(str(tmp_path / "copy")).weights(), source.weights())
    assert (tmp_path / "copy" / template).read_text() == "{{ tools }}"


def test_a_model_is_refused_before_its_weights_are_downloaded(open_model, tmp_path, monkeypatch):
    asked = []

    def download(name, allow_patterns):
        asked.extend(allow_patterns)
        return write(tmp_path, LLAMA | {"rope_parameters": {"type": "yarn"}})

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(SystemExit, match=r"^Cannot load some/model .* is 'yarn'$"):
        open_model("some/model")
    assert asked == ["config.json"]


@pytest.mark.parametrize("change", [{"is_causal": False}, {"auto_map": {"AutoModel": "own.Model"}}])
@pytest.mark.parametrize("settings", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_a_setting_that_changes_the_model_is_refused(open_model, tmp_path, settings, change):
    with pytest.raises(SystemExit, match=f"its {next(iter(change))} must be"):
        open_model(write(tmp_path, settings | change))


def test_an_unknown_tensor_is_refused_and_a_stored_constant_is_not(open_model, tmp_path):
    def with_a_tensor(name):
        file = tmp_path / "model.safetensors"
        write(tmp_path, LLAMA)
        more = {f"model.layers.0.self_attn.{name}": np.zeros(32, "float32")}
        safetensors.numpy.save_file(safetensors.numpy.load(file.read_bytes()) | more, file)
        return open_model(str(tmp_path))

    assert with_a_tensor("rotary_emb.inv_freq").config.hidden_size == 32
    with pytest.raises(SystemExit, match=r"its files have .*q_proj\.bias"):
        with_a_tensor("q_proj.bias")


def test_a_large_integer_rope_theta_is_the_same_number(open_model, tmp_path):
    def loss(theta):
        model = open_model(write(tmp_path, LLAMA | {"rope_theta": theta}))
        return llama.loss(model.weights(), TOKENS, model.config)

    assert loss(2**32) == loss(2.0**32)
