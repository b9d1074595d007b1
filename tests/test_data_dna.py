"""Evo2's loss masks and weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from data.corpus import LossRule
from data.loader import make_batch

GOLDEN = Path(__file__).parent / "golden" / "hyena"
CASES = json.loads((GOLDEN / "mask_cases.json").read_text())
TAG = "|d__Bacteria;p__Bacillota;c__Bacilli;o__None;f__None;g__Bacillus;s__Bacillus cat|"


def batch_of(text, **rule):
    return make_batch(np.array([list(text.encode())]), LossRule(dna=True, **rule))


@pytest.mark.parametrize("mask_eod", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_masks_are_upstreams_robust_ones_except_that_real_ends_of_documents_count(case, mask_eod):
    batch = make_batch(np.array([case["window"]]), LossRule(dna=True, mask_eod_labels=mask_eod))
    ends = [label == 0 and not mask_eod for label in case["window"][1:]]
    mask = [bit == "1" or end for bit, end in zip(case["loss_mask_robust"], ends)]
    weights = [kept * (0.1 if lower == "1" else 1) for kept, lower in zip(mask, case["is_lower"])]
    assert batch.tokens.tolist() == [case["tokens"]]
    assert batch.labels.tolist() == [case["targets"]]
    assert batch.weights[0].tolist() == pytest.approx(weights)


@pytest.mark.parametrize(("renormalize", "mode"), [(True, "normalized_weighted"), (False, "weighted")])
def test_weights_over_count_are_upstreams_share_of_each_token(renormalize, mode):
    cases = [case for case in CASES if case["loss_mask"] == case["loss_mask_robust"] and sum(case["weighted"]) >= 1]
    assert len(cases) > 20
    for case in cases:
        rule = LossRule(dna=True, renormalize=renormalize, mask_eod_labels=True)
        batch = make_batch(np.array([case["window"]]), rule)
        want = np.array(case[mode]) / case["loss_mask"].count("1")
        np.testing.assert_allclose(batch.weights[0] / batch.count, want, rtol=1e-5)


def test_one_ambiguous_base_or_a_cut_tag_costs_a_long_window_nothing_else():
    bases = "".join(np.random.default_rng(0).choice(list("ACGT"), 4000))
    pieces = [(TAG[30:], 0), (bases, 1), ("W", 0), (bases.lower(), 0.1), ("NNNNnn", 0), ("Y", 0), (bases[:99], 1)]
    pieces += [(TAG[:40], 0)]
    text = "".join(piece for piece, _ in pieces)
    batch = batch_of(text)
    assert batch.weights[0].tolist() == pytest.approx([weight for piece, weight in pieces for _ in piece][1:])
    assert torch.equal(batch.tokens, batch_of(text.upper()).tokens)


def test_tags_are_masked_wherever_a_window_cuts_them():
    pieces = [("GATTACA" * 3, 1), (TAG, 0)] * 3
    text = "".join(piece for piece, _ in pieces)
    want = [weight for piece, weight in pieces for _ in piece]
    for start in range(len(text) - 130):
        assert batch_of(text[start : start + 130]).weights[0].tolist() == want[start + 1 : start + 130]


@pytest.mark.parametrize(("length", "counted"), [(2047, 0), (2048, 2047)])
def test_a_stretch_too_long_for_a_tag_loses_only_its_foreign_letter(length, counted):
    assert batch_of("AX" + "C" * (length - 1)).count == counted


def test_the_piece_after_one_too_long_for_a_tag_is_a_tag():
    assert batch_of("A" + "C" * 3000 + "|Gata|TT").weights[0].tolist() == [1] * 3000 + [0] * 6 + [1] * 2


@pytest.mark.parametrize(
    ("after", "opens"), [(";p__None", True), ("r__X", True), ("R", True), (";", True), ("A", False)]
)
def test_what_follows_the_first_bar_decides_whether_it_opens_a_tag(after, opens):
    assert batch_of("AGATA|" + after).weights[0, :4].tolist() == [opens] * 4


def test_ids_above_the_bytes_never_count_as_bases():
    window = np.array([[65] * 2100 + [256 + 65]])
    assert make_batch(window, LossRule(dna=True)).weights[0, -2:].tolist() == [1, 0]
