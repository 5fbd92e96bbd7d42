"""The tokens of a long text, in little memory. A tokenizer needs over 100 bytes for each byte.

The text is read in windows that overlap. Near its edges a window may have other tokens than the
whole text has, so two windows are joined only where they agree.
"""

from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

_WINDOW, _OVERLAP = 2**16, 2**11  # Characters.
_AGREEMENT = 8  # Tokens in a row.


class _Tokens(NamedTuple):
    ids: list[int]
    runs: dict[tuple[Any, ...], int]  # From some tokens and their places to the first one's index.


def tokens_of(text: str, tokenizer: Tokenizer) -> np.ndarray[Any, Any]:
    parts, start, end, first = [], 0, _WINDOW, 0
    while end < len(text):
        overlap = range(end - 3 * _OVERLAP // 4, end - _OVERLAP // 4)
        own = _encoded(text, tokenizer, start, end, overlap)
        following = _encoded(text, tokenizer, end - _OVERLAP, end + _OVERLAP, overlap)
        if seam := next((run for run in own.runs if run in following.runs), None):
            parts.append(np.array(own.ids[first : own.runs[seam]], np.int32))
            start, end, first = end - _OVERLAP, end + _WINDOW, following.runs[seam]
        else:  # As inside a very long word.
            end += end - start
    return np.concatenate([*parts, np.array(tokenizer.encode(text[start:]).ids[first:], np.int32)])


def _encoded(text: str, tokenizer: Tokenizer, start: int, end: int, overlap: range) -> _Tokens:
    encoding = tokenizer.encode(text[start:end])
    places = [start + offset for offset, _ in encoding.offsets]
    ids, runs = encoding.ids, {}
    for i in range(1, len(ids) - _AGREEMENT):
        # The tokens of one character's bytes share their place.
        if places[i] in overlap and places[i - 1] < places[i]:
            runs[(*ids[i : i + _AGREEMENT], *places[i : i + _AGREEMENT])] = i
    return _Tokens(ids, runs)
