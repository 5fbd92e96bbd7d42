"""A text that is read in windows has the tokens of the whole."""

from pydoc_data.topics import topics

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from examples import long_texts

PROSE = "\n".join(topics.values())[:60_000]
TEXT = "".join(
    [
        PROSE[:9000],
        "a" * 3001,
        " ",
        "1234567" * 500,
        "語é🙂" * 900,
        " " * 2500,
        "\r\n" * 700,
        PROSE[9000:],
    ]
)


def trained(kind):
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind == "one long word"))
    if kind == "one long word":  # As Llama 2's.
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("_"), normalizers.Replace(" ", "_")]
        )
    elif kind == "digits in threes":  # As Llama 3's.
        words = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+|."), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [words, pre_tokenizers.ByteLevel(False, False)]
        )
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator(TEXT.splitlines(keepends=True), trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return tokenizer


@pytest.mark.parametrize("kind", ["one long word", "digits in threes", "a space in front"])
def test_each_kind_of_tokenizer(kind, monkeypatch):
    tokenizer, lengths = trained(kind), []

    class Watched:
        def encode(self, text):
            lengths.append(len(text))
            return tokenizer.encode(text)

    monkeypatch.setattr(long_texts, "_WINDOW", 1001)
    monkeypatch.setattr(long_texts, "_OVERLAP", 256)
    assert long_texts.tokens_of(TEXT, Watched()).tolist() == tokenizer.encode(TEXT).ids
    # A window doubles until it has passed the 12,000 odd characters.
    assert max(lengths) < 2 * 13_000 and sum(lengths) < 3 * len(TEXT)
