"""The fine-tuning example, on a tiny random model."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import gpt2, llama
from tests.helpers import ROOT, assert_close, assert_same_bits

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("broadcasting")]
CONFIG = gpt2.Config(vocab_size=16, n_positions=16, n_embd=32, n_layer=1, n_head=2)
WORDS = list("abcdefghijklmnop")


def tiny_weights():
    rng = np.random.default_rng(0)
    return {
        name: np.float32(rng.normal(0, 0.3, shape)) for name, shape in gpt2.shapes(CONFIG).items()
    }


@pytest.fixture
def folder(tmp_path):
    model = tmp_path / "tiny"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG._asdict() | {"model_type": "gpt2"}))
    safetensors.numpy.save_file(tiny_weights(), model / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(model / "tokenizer.json"))
    (tmp_path / "text.txt").write_text(
        "".join(" ".join(WORDS[: 3 + i % 9]) + "\n" for i in range(200))
    )
    return tmp_path


def write_llama(folder, tied=True, dtype="float32", **settings):
    """Replaces the tiny model. Each tensor is seeded by its name, and they fill two files."""
    config = llama.Config(16, 32, 64, 2, 4, 2, None, 16, rope_theta=100.0, tie_word_embeddings=tied)
    shards, places = {"model-1.safetensors": {}, "model-2.safetensors": {}}, {}
    for path, shape in jax.tree.leaves_with_path(llama.shapes(config), lambda x: type(x) is tuple):
        for name in llama.stored_names([key.key for key in path], config):
            rng, places[name] = (
                np.random.default_rng(zlib.crc32(name.encode())),
                list(shards)[len(places) % 2],
            )
            shards[places[name]][name] = rng.normal(0, 0.3, shape[len(path) - 1 :]).astype(
                jnp.dtype(dtype)
            )
    (folder / "tiny/model.safetensors").unlink(missing_ok=True)
    for file, tensors in shards.items():
        safetensors.numpy.save_file(tensors, folder / "tiny" / file)
    (folder / "tiny/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "tiny/config.json").write_text(
        json.dumps(config._asdict() | {"model_type": "llama"} | settings)
    )


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import finetune

    def run(**changes):
        settings = {"model": str(folder / "tiny"), "text": folder / "text.txt", "steps": 30}
        finetune.main(**settings | {"out": folder / "out", "plain": False} | changes)

    return run


def test_the_logits_are_those_of_transformers():
    found = gpt2.logits(tiny_weights(), np.array([[3, 1, 4, 1, 5]]), CONFIG)[0, :, 7]
    # From GPT2LMHeadModel of transformers 5.27.1, for these weights.
    assert_close(found, np.array([-0.814413, -0.73694, -0.868256, -1.071181, -0.859317]), atol=1e-5)


@pytest.mark.parametrize(
    ("tied", "expected"),
    [
        (True, [0.28965, 0.582649, 0.350255, 0.363671, 0.445028]),
        (False, [-0.12121, -0.301024, -0.158099, -0.060461, -0.137226]),
    ],
)
def test_so_are_llamas_from_several_files_and_again_from_their_export(
    tied, expected, folder, run, monkeypatch
):
    """The values are from LlamaForCausalLM of transformers 5.27.1."""
    import model_files

    write_llama(
        folder, tied, rope_theta=1.0, rope_parameters={"rope_theta": 100.0, "rope_type": "default"}
    )
    monkeypatch.setattr(model_files, "_SHARD_BYTES", 20_000)
    source = model_files.open_model(str(folder / "tiny"))
    source.export(jax.tree.leaves_with_path(source.weights()), folder / "copy")
    assert len(list(folder.glob("copy/*.safetensors"))) > 2
    for model in (source, model_files.open_model(str(folder / "copy"))):
        params = model.weights()
        states = llama.hidden_states(params, np.array([[3, 1, 4, 1, 5, 0]]), model.config)
        assert_close(
            llama.logits(params, states, model.config)[0, :, 7], np.array(expected), atol=1e-5
        )


def kill_a_run(folder, devices):
    arguments = ["--model", folder / "tiny", "--text", folder / "text.txt", "--steps", "30"]
    dies = (
        "import os, runpy, sys, tqdm\n"
        "tqdm.tqdm.set_postfix = lambda bar, m: m['steps'] < 15 or os.kill(os.getpid(), 9)\n"
        "runpy.run_path('finetune.py', run_name='__main__')"
    )
    killed = subprocess.run(
        [sys.executable, "-c", dies, *arguments, "--out", folder / "killed"],
        cwd=ROOT / "examples",
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        capture_output=True,
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr


def losses(out):
    entries = map(json.loads, (out / "log.jsonl").read_text().splitlines())
    return [*{entry["step"]: entry["loss"] for entry in entries}.values()]


@pytest.mark.parametrize("devices", [1, 3])
def test_a_run_resumes_on_another_number_of_devices(devices, folder, run, capsys, monkeypatch):
    import finetune

    write_llama(folder)
    run()
    kill_a_run(folder, devices)
    trained, train = [], finetune.train
    monkeypatch.setattr(finetune, "train", lambda *own: trained.append(train(*own)) or trained[0])
    run(out=folder / "killed")
    assert "Resuming after step 10" in capsys.readouterr().out
    assert_close(losses(folder / "killed"), losses(folder / "out"), rtol=2e-3)
    assert trained[0][0]["layers"]["mlp.up_proj"].addressable_shards[0].data.shape == (2, 16, 32)


def test_a_killed_run_resumes_to_the_same_bits(folder, run, capsys):
    extras = [
        "generation_config.json",
        "chat_template.jinja",
        "special_tokens_map.json",
        "added_tokens.json",
    ]
    for name in extras:
        (folder / "tiny" / name).write_text(name)
    run()
    printed = capsys.readouterr().out
    before, after = re.fullmatch(
        r"Held-out loss: (\S+) before, (\S+) after", printed.splitlines()[-1]
    ).groups()
    assert float(after) < float(before) - 0.01 and "bytes per weight" in printed

    kill_a_run(folder, jax.device_count())
    run(out=folder / "killed")
    assert "Resuming after step 10" in capsys.readouterr().out
    whole, resumed = (
        safetensors.numpy.load_file(folder / out / "model/model.safetensors")
        for out in ("out", "killed")
    )
    assert_same_bits(resumed, whole)
    assert [(folder / "out/model" / name).read_text() for name in extras] == extras
    assert whole.keys() == {f"transformer.{name}" for name in gpt2.shapes(CONFIG)}
    assert {value.dtype.name for value in whole.values()} == {"float32"}

    files = {path: path.read_bytes() for path in (folder / "out").rglob("*") if path.is_file()}
    with pytest.raises(SystemExit, match=r"holds a run with another number of steps"):
        run(steps=31)
    write_llama(folder)
    with pytest.raises(SystemExit, match=r"holds a run with another copy of the model"):
        run()
    assert {path: path.read_bytes() for path in files} == files


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_llama_follows_float32_optax_whatever_the_dtype_of_its_files(dtype, folder, run):
    write_llama(folder, dtype=dtype)
    run()
    run(out=folder / "plain", plain=True)
    assert_close(losses(folder / "out"), losses(folder / "plain"), rtol=5e-3)


def test_a_run_takes_its_shape_from_the_options_and_resumes_only_with_the_same(folder, run):
    options = {"length": 8, "rows": 6, "steps": 2}
    run(micro_batches=3, memory=10**9, **options)
    run(micro_batches=1, out=folder / "whole", **options)
    assert_close(losses(folder / "out"), losses(folder / "whole"), rtol=1e-3)
    with pytest.raises(SystemExit, match="another length and batch and number of micro-batches"):
        run(steps=2)
    with pytest.raises(SystemExit, match="must divide the batch"):
        run(rows=3)


# The third release dropped a stored head, and its runs go on without it.
@pytest.mark.parametrize("release", [3, 4])
def test_a_run_of_an_earlier_release_resumes(folder, run, monkeypatch, release):
    released = ROOT / f"tests/released/{release}/finetune"
    shutil.copytree(released, folder / "old")
    monkeypatch.chdir(folder / "old")
    run(model="tiny", steps=20, out=folder / "old/out")
    found, expected = (
        [json.loads(line)["loss"] for line in log.read_text().splitlines()[-10:]]
        for log in (folder / "old/out/log.jsonl", released / "uninterrupted.jsonl")
    )
    assert_close(found, expected, rtol=1e-3)


def test_a_run_of_the_second_release_resumes_on_the_same_batches(folder, run, monkeypatch):
    released, text = ROOT / "tests/released/2/finetune", folder / "text.txt"
    shutil.copytree(released / "out", folder / "out")
    text.write_text(text.read_text().replace("c\n", "c\n\n"))
    monkeypatch.chdir(folder)
    run(model="tiny", steps=20)
    found, expected = (
        [json.loads(line)["loss"] for line in log.read_text().splitlines()[-10:]]
        for log in (folder / "out/log.jsonl", released / "uninterrupted.jsonl")
    )
    assert_close(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (None, "Cannot read"),
        (b" \n", "is empty"),
        (b"a b c\n", "too short"),
        (b"\xff\xfea\0", "as UTF-8"),
    ],
)
def test_a_bad_text(folder, run, content, text):
    if content is not None:
        (folder / "bad.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=f"^.*{text}.*$"):
        run(text=folder / "bad.txt")
    assert not (folder / "out").exists()


def test_a_model_that_cannot_be_loaded(folder, run, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no route\nto the hub")

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    with pytest.raises(SystemExit, match=r"^Cannot load some/model .*no route to the hub$"):
        run(model="some/model")
    (folder / "tiny/config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(SystemExit, match="its model_type is 'bert'"):
        run()


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_in_the_place_of_a_file(name, folder, run):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
    (folder / "tiny" / name).write_text(pointer)
    with pytest.raises(SystemExit, match=f"^.*{name} is only a Git LFS pointer.*git lfs pull.*$"):
        run()


def test_a_folder_with_other_files_is_left_alone(folder, run):
    with pytest.raises(SystemExit, match="holds other files"):
        run(out=folder / "tiny")


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type .* is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type .* is 'yarn'"),
        ({"rope_parameters": {"type": "yarn"}}, "rope_type .* is 'yarn'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"intermediate_size": 32}, r"down_proj.weight has shape \(32, 64\)"),
    ],
)
def test_a_llama_that_it_does_not_compute(settings, text, folder, run):
    write_llama(folder, **settings)
    with pytest.raises(SystemExit, match=f"^.*{text}.*$"):
        run()


def test_a_token_beyond_the_table(folder, run):
    tokenizer = Tokenizer.from_file(str(folder / "tiny/tokenizer.json"))
    tokenizer.add_tokens(["a b"])
    tokenizer.save(str(folder / "tiny/tokenizer.json"))
    with pytest.raises(SystemExit, match=r"^The tokenizer gives token 16.*$"):
        run()
    assert not (folder / "out").exists()


def test_a_folder_that_cannot_be_used(folder, run):
    with pytest.raises(SystemExit, match=r"^Cannot write to .*$"):
        run(out=folder / "text.txt/out")
    (folder / "out").mkdir()
    (folder / "out/settings.json").touch()
    with pytest.raises(SystemExit, match=r"^Cannot read .*settings.json.*$"):
        run()


def test_a_loss_that_is_not_finite_ends_the_run_with_valid_json_and_no_export(folder, run):
    weights = tiny_weights() | {"ln_f.bias": np.full(32, np.nan, "float32")}
    safetensors.numpy.save_file(weights, folder / "tiny/model.safetensors")
    with pytest.raises(SystemExit, match="loss of step 1 is nan"):
        run()
    assert json.loads((folder / "out/log.jsonl").read_text())["loss"] is None
    assert not list(folder.glob("out/model*"))


@pytest.mark.parametrize("length", [3, 4, 6])
def test_rows_hold_the_tokens_of_the_whole_text(length, run):
    import finetune_files

    tokenizer = Tokenizer(models.BPE({"a": 0, "\n": 1, "\n\n": 2}, [("\n", "\n")]))
    rows = finetune_files.packed_rows("a\n\na\naa\n\n", tokenizer, length)
    assert rows[rows != gpt2.PADDING].tolist() == [0, 2, 0, 1, 0, 0, 2]
