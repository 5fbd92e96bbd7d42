import gzip
import re
import struct
import subprocess
import sys

import numpy as np
import pytest

from examples import factorise, mnist_files
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def demo(*arguments):
    command = [sys.executable, ROOT / "examples/train.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def accuracies(output):
    return [float(found) for found in re.findall(r"test accuracy ([\d.]+)%", output)]


@pytest.fixture
def folder(tmp_path):
    """Two classes, each with one lit pixel. The training files are gzipped."""
    labels = np.arange(256, dtype=np.uint8) % 2
    images = 255 * np.eye(4, dtype=np.uint8)[labels].reshape(-1, 2, 2)
    for name, array in [("images-idx3-ubyte", images), ("labels-idx1-ubyte", labels)]:
        data = (
            struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        )
        (tmp_path / f"train-{name}.gz").write_bytes(gzip.compress(data))
        (tmp_path / f"t10k-{name}").write_bytes(data)
    return tmp_path


def test_digits():
    output = demo().stdout
    assert [found >= 95 for found in accuracies(output)] == [True] * 3
    assert "DtypeError: adadelta: 4 of 4 gradients" in output


def test_a_folder_of_mnist_files(folder):
    assert accuracies(demo("--data", folder).stdout) == [100] * 3


def test_a_folder_without_them(tmp_path):
    result = demo("--data", tmp_path)
    assert result.returncode == 2 and "has no file train-images" in result.stderr


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte"])
def test_a_truncated_file(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name} is not a whole"):
        mnist_files.load(folder)


def test_any_changed_byte_of_a_gzipped_file_is_harmless_or_names_the_file(folder):
    file, messages = folder / "train-images-idx3-ubyte.gz", set()
    whole, expected = file.read_bytes(), mnist_files.load(folder)[0][0]
    for i in range(len(whole)):
        file.write_bytes(whole[:i] + bytes([whole[i] ^ 0xFF]) + whole[i + 1 :])
        try:
            np.testing.assert_array_equal(mnist_files.load(folder)[0][0], expected)
        except ValueError as error:
            messages.add(str(error))
    assert all(file.name in text for text in messages)
    assert any("while decompressing" in text for text in messages)
    (line,) = demo("--data", folder).stderr.splitlines()
    assert file.name in line


def test_both_ways_to_factorise_reach_the_same_loss(monkeypatch, capsys):
    monkeypatch.setattr(factorise, "SIZES", {"users": 200, "items": 20})
    factorise.main()
    dense, sparse = (
        np.float32(pair) for pair in re.findall(r"loss (\S+) to (\S+),", capsys.readouterr().out)
    )
    assert dense[1] < dense[0] / 10
    np.testing.assert_allclose(sparse, dense, atol=2e-4)
