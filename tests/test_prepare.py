"""The `prepare` command, and the readers and the split beneath it."""

import gzip
import json
import random
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from data import prepare, records
from data.indexed import read_pair
from data.prepare import split_by_tokens
from data.sources import read_blend
from errors import UserError
from tools.prepare import main

FASTA = ">one a>b é\nACGTacgtNN\nGGCC\n>two\nTTGA\n"
TAG = "|d__Bacteria;p__None;c__Bacilli;o__None;f__None;g__None;s__B. subtilis|"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["whole", "tiny blocks"])
def blocks(request, monkeypatch):
    if request.param != "whole":
        for module, name, size in [(records, "BLOCK", 3), (records, "BATCH", 70), (prepare, "BATCH", 2)]:
            monkeypatch.setattr(module, name, size)


def documents(prefix):
    file = read_pair(Path(prefix))
    return [bytes(file[index]).decode() for index in range(len(file))]


def run(content, options="", name="in.fa"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    main([name, "--output", "out/x", *options.split()])
    return None if "--split" in options else documents("out/x")


def other_strand(bases):
    return "".join({"A": "T", "C": "G", "G": "C", "T": "A"}[base] for base in reversed(bases))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("wrapped.fa", FASTA),
        ("unwrapped.fna", FASTA.replace("NN\n", "NN")),
        ("ragged.fasta", FASTA.replace("ACGT", "A\nCG \n\tT")),
        ("crlf.FA", FASTA.replace("\n", "\r\n")),
        ("cr.fa", FASTA.replace("\n", "\r")),
        ("blank.fa", "\n\n" + FASTA.replace("\n", "\n\n")),
        ("unfinished.fa", FASTA.rstrip()),
        ("joined.fa", "\ufeff" + FASTA.replace("\n>two", "\ufeff>two")),
        ("latin.fa", FASTA.encode("latin-1")),
        ("sequence.txt", FASTA),
        ("members.fa.gz", gzip.compress(FASTA[:15].encode(), mtime=0) + gzip.compress(FASTA[15:].encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value and "\r" not in value else "",
)
def test_fasta_gives_the_same_tokens_however_it_is_saved(name, content, blocks):
    assert run(content, name=name) == ["ACGTacgtNNGGCC\0", "TTGA\0"]


@pytest.mark.parametrize("content", ["ACGTTGCA\nGGATCC\n", ">a\n 1 acgttgca ggatcc\n"])
def test_dna_that_is_read_as_text_gets_a_note(content, capsys):
    run("Some words of plain prose.", name="prose.txt")
    assert not capsys.readouterr().err
    assert run(content, name="dna.txt") == [content + "\0"]
    assert "dna.txt looks like DNA but is read as text" in capsys.readouterr().err


def test_random_fasta_is_read_back_at_any_block_size(monkeypatch):
    rng = random.Random(0)
    for _ in range(100):
        monkeypatch.setattr(records, "BLOCK", rng.randint(1, 50))
        sequences = ["".join(rng.choices("ACGTnacgt-", k=rng.randint(0, 60))) for _ in range(rng.randint(0, 5))] + ["A"]
        lines = []
        for bases in sequences:
            lines.append(">" + "".join(rng.choices("AC >|;é\x0c", k=rng.randint(0, 20))))
            lines += textwrap.wrap(bases, rng.randint(1, 30)) + [""] * rng.randint(0, 2)
        assert run(rng.choice(["\n", "\r\n", "\r"]).join(lines)) == [bases + "\0" for bases in sequences]


def test_text_and_jsonl_as_windows_saves_them(blocks):
    assert run("\ufeffOne é\r\n\r\ntwo words\r\n", name="a.txt") == ["One é\n\ntwo words\n\0"]
    lines = [json.dumps({"id": 1, "body": text}, ensure_ascii=False) for text in ("a\nb", "é\u2028c")]
    assert run("\ufeff" + "\r\n\r\n".join(lines), "--json-key body", "a.jsonl") == ["a\nb\0", "é\u2028c\0"]


def test_records_of_one_name_are_both_kept_and_skipped_ones_are_counted(capsys, blocks):
    fasta = ">a 1\nAC\n>a 2\nGT\n>none\n>gap\nAnNNT\n>two\nNNANN\n"
    assert run(fasta) == ["AC\0", "GT\0", "\0", "AnNNT\0", "NNANN\0"]
    assert "5 records; 1 empty kept" in capsys.readouterr().out
    assert run(fasta, "--drop-empty-sequences --nnn-filter") == ["AC\0", "GT\0", "NNANN\0"]
    assert "5 records; 1 empty skipped; 1 with NNN skipped" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ("--embed-reverse-complement", ["AAcgtuRYKMBDHVNSW\0", "WSNBDHVKMRYaacgTT\0"]),
        ("--random-reverse-complement 1 --force-uppercase", ["WSNBDHVKMRYAACGTT\0"]),
        ("--random-reverse-complement 1 --transcribe transcribe", ["WSNBDHVKMRYaacgUU\0"]),
        ("--transcribe back_transcribe", ["AAcgttRYKMBDHVNSW\0"]),
        ("--no-append-eod", ["AAcgtuRYKMBDHVNSW"]),
        ("--enforce-sample-length 20", ["AAcgtuRYKMBDHVNSW\0\1\1"]),
        ("--enforce-sample-length 18", ["AAcgtuRYKMBDHVNSW\0"]),
    ],
)
def test_genome_options(options, want, blocks):
    assert run(">a\nAAcgtuRYKMBDHVNSW\n", options) == want


def test_random_strands_follow_the_probability_and_the_seed():
    first = run(">a\nA\n" * 1000, "--random-reverse-complement 0.25")
    assert 200 < first.count("T\0") < 300
    assert first == run(">a\nA\n" * 1000, "--random-reverse-complement 0.25")
    assert first != run(">a\nA\n" * 1000, "--random-reverse-complement 0.25 --seed 1")


def test_the_first_matching_lineage_is_tagged_at_each_spacing(blocks):
    Path("tax.yaml").write_text(
        "1.10: {domain: Bacteria, phylum: null, Class: Bacilli, species: B.\xa0subtilis}\nNC_: {domain: Archaea}\n",
        "utf-8",
    )
    fasta, options = ">NC_1.10 x\nAACCGGTTAC\n>other NC_\nGG\n", "--taxonomy-data tax.yaml"
    got = run(fasta, f"{options} --prompt-spacer-length {len(TAG) + 4} --embed-reverse-complement")
    assert got == [f"{TAG}AACC{TAG}GGTT{TAG}AC\0", f"{TAG}GTAA{TAG}CCGG{TAG}TT\0", "GG\0", "CC\0"]
    dropped = run(fasta * 200, f"{options} --random-lineage-dropout 0.25")[::2]
    assert 25 < sum("d__None" in document for document in dropped) < 75
    assert any("d__None" in document and "Bacilli" in document for document in dropped)


def test_every_genome_is_in_every_split_with_both_its_strands():
    genomes = ["".join(random.Random(seed).choices("ACGT", k=20_000)) for seed in range(3)]
    run("".join(f">g\n{genome}\n" for genome in genomes), "--split 70,20,10 --embed-reverse-complement")
    blend = read_blend("out/x_blend.yaml", None)
    for (source,), (start, stop) in zip(blend, [(0, 14_000), (14_000, 18_000), (18_000, 20_000)], strict=True):
        strands = [strand for g in genomes for strand in (g[start:stop], other_strand(g[start:stop]))]
        assert documents(source.paths[0]) == [strand + "\0" for strand in strands]
    assert len(list(Path("out").iterdir())) == 7


@pytest.mark.parametrize("seed", range(40))
def test_a_split_gives_each_token_to_one_side_in_the_given_shares(seed):
    rng = np.random.default_rng(seed)
    lengths = np.append(rng.lognormal(rng.uniform(3, 8), rng.uniform(0, 2), rng.integers(1, 300)).astype(int), 999)
    shares = [[0.9, 0.05, 0.05], [0.5, 0.0, 0.5], [1.0, 0.0, 0.0], [0.7, 0.3, 0.0]][seed % 4]
    splits = split_by_tokens(np.stack([np.arange(len(lengths)), 0 * lengths, lengths], axis=1), shares)
    reached = np.zeros_like(lengths)
    for spans, share in zip(splits, shares):
        record, start, stop = spans.T
        assert (start == reached[record]).all() and (len(spans) > 0) == (share > 0)
        reached[record] = stop
        assert (stop - start).sum() == pytest.approx(share * lengths.sum(), rel=0.3)
    assert (reached == lengths).all()


def test_no_genome_lands_whole_in_a_split_however_many_there_are():
    lengths = np.full(5000, 30_000)
    _, _, test = split_by_tokens(np.stack([np.arange(5000), 0 * lengths, lengths], axis=1), [0.9, 0.05, 0.05])
    assert test.tolist() == [[genome, 28_500, 30_000] for genome in range(5000)]


def test_short_records_stay_whole_and_each_part_of_the_input_is_validated():
    run("".join(f'{{"text": "{number:04}"}}\n' for number in range(2000)), "--split 9,1", "a.jsonl")
    train, validation = ([int(text[:-1]) for text in documents(f"out/x_{split}")] for split in ("train", "validation"))
    assert sorted(train + validation) == list(range(2000)) and len(validation) == 200
    assert np.diff([0, *validation, 2000]).max() < 30


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.fa", "", "", "a.fa holds no sequence"),
        ("a.fa", ">only a header\n", "", "a.fa holds no sequence"),
        ("a.fa", "ACGT\n", "", "a.fa does not start with a '>'"),
        ("a.fa", FASTA.encode("utf-16"), "", "UTF-8"),
        ("a.fa", ">x\n  1 acgt\n", "", "record 'x' holds '1'"),
        ("a.fa", ">x\nAC\0\0", "", "record 'x' holds"),
        ("a.fa.gz", gzip.compress(FASTA.encode())[:-9], "", "cannot read a.fa.gz"),
        ("a.fa", gzip.compress(FASTA.encode()), "", "if it is compressed, end its name in .gz"),
        ("a.fa", ">x\nAC\n>y\nA\xa0C\n>z\nG", "", r"record 'y' holds '\\xa0'"),
        ("a.fastq", "@read\nAC\n+\nII\n", "", "convert it"),
        ("a.txt", "\n \n", "", "a.txt holds no text"),
        ("a.txt", "café au lait".encode("latin-1"), "", "a.txt is not UTF-8"),
        ("a.txt", "words".encode("utf-16-le"), "", "UTF-16"),
        ("a.txt", "words", "--embed-reverse-complement", "is for FASTA"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"', "", "line 2 is not JSON"),
        ("a.jsonl", '{"body": "a"}', "", "line 1 has no text under 'text'.*--json-key"),
        ("a.jsonl", '{"text": "\\ud83d"}', "", "line 1 escapes half"),
        ("a.fa", FASTA, "--enforce-sample-length 14", "record 1 gives 15 tokens"),
        ("a.fa", FASTA, "--random-reverse-complement 2", "from 0 to 1"),
        ("a.fa", FASTA, "--split 1,x", "--split 1,x"),
        ("a.fa", ">a\nA\n", "--split 90,5,5", "leaves nothing for x_validation"),
        ("a.fa", ">a\nNNN\n", "--nnn-filter", "leaves nothing"),
        ("a.fa", FASTA, "--reverse", "--reverse"),
        ("a.fa", FASTA, "missing.fa", "no file missing.fa"),
        ("a.fa", FASTA, "--output a.fa/x", "cannot write --output a.fa/x"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_bad_input_gets_its_message_and_leaves_earlier_output_as_it_was(name, content, options, message):
    before = run(">old\nGATTACA\n")
    with pytest.raises(UserError, match=message):
        run(content, options, name)
    assert sorted(path.name for path in Path("out").iterdir()) == ["x.bin", "x.idx"] and documents("out/x") == before


@pytest.mark.parametrize(
    ("taxonomy", "options", "message"),
    [
        ("one: {genius: Bacillus}", "", "genius is not a rank"),
        ("one: Bacillus", "", "under one: expected ranks"),
        ("one: {genus: a|b}", "", "without '|'"),
        ('one: {genus: "a\\0"}', "", "must be printable"),
        ("one: {genus: A}\none: {genus: B}", "", "line 2: one is set twice"),
        ("three: {genus: Bacillus}", "", "no key of tax.yaml"),
        ("one: {genus: Bacillus}", "--prompt-spacer-length 9", "--prompt-spacer-length 9"),
    ],
)
def test_a_faulty_taxonomy_is_refused(taxonomy, options, message):
    Path("tax.yaml").write_text(taxonomy)
    with pytest.raises(UserError, match=message):
        run(FASTA, f"--taxonomy-data tax.yaml {options}")


def test_an_overlong_jsonl_line_is_refused(monkeypatch):
    monkeypatch.setattr(records, "LONGEST_LINE", 20)
    with pytest.raises(UserError, match="line 2 has over 20 characters"):
        run('{"text": "a"}\n{"text": "a long line"}', name="a.jsonl")


def test_memory_does_not_grow_with_the_length_of_a_record():
    Path("big.fa").write_bytes(b">one line\n" + b"ACGT" * 10_000_000)
    tracemalloc.start()
    main(["big.fa", "--output", "big", "--embed-reverse-complement"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert read_pair(Path("big")).lengths.tolist() == [40_000_001] * 2 and peak < 20_000_000


def test_prepare_does_not_import_torch():
    script = "import sys, tools.prepare; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent.parent).returncode == 0
