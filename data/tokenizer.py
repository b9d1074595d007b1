"""Text to token ids and back: UTF-8 bytes as they are, or BPE through the `tokenizers` package."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from data.settings import DataSettings
from errors import UserError, require, user_path

BYTES = json.dumps({"kind": "bytes"})
USUAL_EOD_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<eod>", "<EOD>")


class ByteTokenizer:
    """Evo2's tokenizer: 0 ends a document, 1 pads, and ids from 256 up are never used."""

    is_bytes, vocab_size = True, 512
    eod, packed_eod = 0, b"\0"
    dtype: np.dtype = np.dtype("u1")  # of an id in a .bin file

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(min(int(token), 255) for token in ids).decode(errors="replace")  # 255 is never valid UTF-8

    def pack(self, texts: list[bytes]) -> list[bytes]:
        """For each UTF-8 text, its ids as a .bin file holds them."""
        return texts

    def to_json(self) -> str:
        """All that `tokenizer_from_json` needs."""
        return BYTES


class BpeTokenizer:
    """Encodes the text alone, whatever its definition says of start tokens, truncation and padding."""

    is_bytes = False

    def __init__(self, definition: dict, eod_token: str | None) -> None:
        try:
            import tokenizers
        except ImportError:
            raise UserError("a BPE tokenizer needs the `tokenizers` package: pip install tokenizers") from None
        self.definition = definition | {"truncation": None, "padding": None}
        self.inner: Any = tokenizers.Tokenizer.from_str(json.dumps(self.definition))
        if hasattr(self.inner, "compile"):  # from version 1.0 on, only a compiled tokenizer encodes
            self.inner = self.inner.compile()
        vocabulary = self.inner.get_vocab()
        found = [token for token in ([eod_token] if eod_token else USUAL_EOD_TOKENS) if token in vocabulary]
        require(found, f"the tokenizer has no {eod_token or 'known end-of-document token'}; name one by --eod-token")
        self.eod_token = found[0]
        self.eod: int = vocabulary[self.eod_token]
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.dtype: np.dtype = np.dtype("<u2" if self.vocab_size < 65500 else "<i4")  # Megatron's choice
        self.packed_eod = np.array(self.eod, self.dtype).tobytes()

    def encode(self, text: str) -> list[int]:
        return list(self.inner.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Iterable[int]) -> str:
        return self.inner.decode([int(token) for token in ids], skip_special_tokens=False)

    def pack(self, texts: list[bytes]) -> list[bytes]:
        encodings = self.inner.encode_batch([text.decode() for text in texts], add_special_tokens=False)  # on all cores
        return [np.array(encoding.ids, self.dtype).tobytes() for encoding in encodings]

    def to_json(self) -> str:
        return json.dumps({"kind": "bpe", "eod_token": self.eod_token, "definition": self.definition})


Tokenizer = ByteTokenizer | BpeTokenizer


def load_tokenizer(settings: DataSettings, stored: str | None = None) -> Tokenizer:
    """The one that the settings name; or else the one that was `stored` with loaded weights; or else bytes."""
    eod = settings.eod_token
    tokenizer = read_bpe(settings) if settings.names_tokenizer else tokenizer_from_json(stored or BYTES, eod)
    require(not (tokenizer.is_bytes and eod), f"--eod-token {eod} needs a BPE tokenizer")
    require(tokenizer.is_bytes or not settings.dna_loss, "--dna-loss needs bytes, not a BPE tokenizer; leave it out")
    return tokenizer


def read_bpe(settings: DataSettings) -> BpeTokenizer:
    try:
        if settings.vocab_path and settings.merges_path:
            definition = gpt2_definition(read_text(settings.vocab_path), read_text(settings.merges_path))
        else:
            definition = json.loads(read_text(settings.tokenizer))
        return BpeTokenizer(definition, settings.eod_token)
    except UserError:
        raise
    except Exception as error:  # the package raises plain Exception
        files = f"{settings.vocab_path} and {settings.merges_path}" if settings.vocab_path else settings.tokenizer
        raise UserError(f"cannot read a tokenizer from {files}: {error}") from None


def tokenizer_from_json(text: str, eod_token: str | None = None) -> Tokenizer:
    saved = json.loads(text)
    if saved["kind"] == "bytes":
        return ByteTokenizer()
    return BpeTokenizer(saved["definition"], eod_token or saved["eod_token"])


def gpt2_definition(vocabulary: str, merges: str) -> dict:
    """The tokenizer.json that stands for a vocab.json and a merges.txt."""
    ids = json.loads(vocabulary)
    pairs = [line.split() for line in merges.split("\n") if line.strip() and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[token], "content": token} | flags for token in USUAL_EOD_TOKENS if token in ids],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": pairs},
    }


def read_text(path: str) -> str:
    return user_path(path).read_text(encoding="utf-8-sig")
