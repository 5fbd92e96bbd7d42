"""The fine-tuning example, on a tiny random model."""

import json
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import gpt2
from tests.helpers import ROOT, assert_close, assert_same_bits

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


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import finetune

    def run(**changes):
        settings = {"model": str(folder / "tiny"), "text": folder / "text.txt", "steps": 30}
        with jax.numpy_rank_promotion("allow"):
            finetune.main(**settings | {"out": folder / "out", "plain": False} | changes)

    return run


def test_the_logits_are_those_of_transformers():
    with jax.numpy_rank_promotion("allow"):
        found = gpt2.logits(tiny_weights(), np.array([[3, 1, 4, 1, 5]]), CONFIG)[0, :, 7]
    # From GPT2LMHeadModel of transformers 5.27.1, for these weights.
    assert_close(found, np.array([-0.814413, -0.73694, -0.868256, -1.071181, -0.859317]), atol=1e-5)


def test_a_killed_run_resumes_to_the_same_bits(folder, run, capsys):
    run()
    printed = capsys.readouterr().out
    before, after = re.fullmatch(
        r"Held-out loss: (\S+) before, (\S+) after", printed.splitlines()[-1]
    ).groups()
    assert float(after) < float(before) - 0.01 and "bytes per weight" in printed

    arguments = [
        "--model",
        folder / "tiny",
        "--text",
        folder / "text.txt",
        "--steps",
        "30",
        "--out",
        folder / "killed",
    ]
    dies = (
        "import os, runpy, sys, tqdm\n"
        "tqdm.tqdm.set_postfix = lambda bar, m: m['steps'] < 15 or os.kill(os.getpid(), 9)\n"
        "runpy.run_path('finetune.py', run_name='__main__')"
    )
    killed = subprocess.run(
        [sys.executable, "-c", dies, *arguments], cwd=ROOT / "examples", capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    run(out=folder / "killed")
    assert "Resuming after step 10" in capsys.readouterr().out
    whole, resumed = (
        safetensors.numpy.load_file(folder / out / "model/model.safetensors")
        for out in ("out", "killed")
    )
    assert_same_bits(resumed, whole)
    assert whole.keys() == {f"transformer.{name}" for name in gpt2.shapes(CONFIG)}
    assert {value.dtype.name for value in whole.values()} == {"float32"}

    files = {path: path.read_bytes() for path in (folder / "out").rglob("*") if path.is_file()}
    with pytest.raises(SystemExit, match=r"holds a run with another number of steps"):
        run(steps=31)
    assert {path: path.read_bytes() for path in files} == files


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


def test_a_folder_with_other_files_is_left_alone(folder, run):
    with pytest.raises(SystemExit, match="holds other files"):
        run(out=folder / "tiny")
