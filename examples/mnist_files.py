"""Reads a folder of MNIST-format files, such as Fashion-MNIST."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np

# Flat images from 0 to 1, and their labels.
Split = tuple[np.ndarray, np.ndarray]


def load(folder: Path) -> tuple[Split, Split]:
    """The training and the test split. The files may be gzipped."""
    return _split(folder, "train"), _split(folder, "t10k")


def _split(folder: Path, prefix: str) -> Split:
    images, labels = _read(folder, f"{prefix}-images", 3), _read(folder, f"{prefix}-labels", 1)
    if len(images) != len(labels) or not len(labels):
        raise ValueError(f"{folder} has {len(images)} {prefix} images and {len(labels)} labels")
    return images.reshape(len(images), -1) / np.float32(255), labels.astype(np.int32)


def _read(folder: Path, stem: str, axes: int) -> np.ndarray:
    files = sorted(path for path in folder.glob(f"{stem}?idx{axes}-ubyte*") if path.is_file())
    if not files:
        raise ValueError(f"{folder} has no file {stem}-idx{axes}-ubyte, plain or gzipped")
    try:
        data = files[0].read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = struct.unpack_from(f">{axes + 1}I", data)
        if magic != 0x800 + axes:
            raise ValueError("wrong magic number")
        return np.frombuffer(data, np.uint8, offset=4 * (axes + 1)).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise ValueError(f"{files[0]} is not a whole MNIST-format file: {error}") from error
