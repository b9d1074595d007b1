"""Byte and BPE tokenizers, on a vocabulary small enough to encode by hand."""

import json
import sys

import pytest

from data import records
from data.indexed import read_pair
from data.settings import DataSettings
from data.tokenizer import load_tokenizer, tokenizer_from_json
from errors import UserError
from tools.prepare import main

TOKENS = ["t", "h", "e", "a", "#", "Ġ", "Ċ", "th", "the", "Ġthe", "##", "ĠĠ", "<|endoftext|>"]  # Ġ: space, Ċ: newline
MERGES = "#version: 0.2\nt h\nth e\nĠ the\n# #\nĠ Ġ\n"


@pytest.fixture
def files(tmp_path):
    pytest.importorskip("tokenizers")
    (tmp_path / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(TOKENS)}), "utf-8-sig")
    (tmp_path / "merges.txt").write_text(MERGES, "utf-8-sig", newline="\r\n")
    return {"vocab_path": str(tmp_path / "vocab.json"), "merges_path": str(tmp_path / "merges.txt")}


def test_bytes_are_their_own_ids():
    tokenizer = tokenizer_from_json(load_tokenizer(DataSettings()).to_json())
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.encode("Aé")) == (512, 0, [65, 195, 169])
    assert tokenizer.decode([65, 195, 169, 300, 66]) == "Aé\ufffdB"


def test_vocabulary_and_merges_encode_as_by_hand_and_survive_a_checkpoint(files):
    tokenizer = load_tokenizer(DataSettings(**files))
    text, want = "the hat the##\n<|endoftext|>", ["the", "Ġ", "h", "a", "t", "Ġthe", "##", "Ċ", "<|endoftext|>"]
    for each in (tokenizer, tokenizer_from_json(tokenizer.to_json())):
        assert [TOKENS[id] for id in each.encode(text)] == want
        assert (each.decode(each.encode(text)), each.eod, each.vocab_size) == (text, 12, 13)


def test_a_tokenizer_json_never_truncates_and_may_name_its_own_end_token(files, tmp_path):
    definition = json.loads(load_tokenizer(DataSettings(**files)).to_json())["definition"]
    definition["truncation"] = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(definition).replace("<|endoftext|>", "<stop>"))
    with pytest.raises(UserError, match="--eod-token"):
        load_tokenizer(DataSettings(tokenizer=str(path)))
    tokenizer = load_tokenizer(DataSettings(tokenizer=str(path), eod_token="<stop>"))
    assert (tokenizer.encode("the the the"), tokenizer.eod) == ([8, 9, 9], 12)


def test_a_text_read_in_blocks_gets_the_tokens_of_the_whole(files, tmp_path, monkeypatch):
    text = "the   hat the\n the ## that " * 40
    (tmp_path / "a.txt").write_text(text)
    flags = ["--vocab-path", files["vocab_path"], "--merges-path", files["merges_path"]]
    for block in range(20, 40):
        monkeypatch.setattr(records, "BLOCK", block)
        main([str(tmp_path / "a.txt"), "--output", str(tmp_path / "out"), *flags])
        file = read_pair(tmp_path / "out")
        assert file.tokens.dtype == "uint16" and len(file) == 1
        assert file[0].tolist() == [*load_tokenizer(DataSettings(**files)).encode(text), 12]


def test_a_file_that_is_no_tokenizer_and_a_missing_package_are_named(files, monkeypatch):
    with pytest.raises(UserError, match="cannot read a tokenizer from .*vocab.json"):
        load_tokenizer(DataSettings(tokenizer=files["vocab_path"]))
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UserError, match="pip install tokenizers"):
        load_tokenizer(DataSettings(**files))
