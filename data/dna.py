"""Evo2's loss weights: which labels of a window of DNA count, and how much.

A, C, G and T count; in lower case, which marks repeats, they count a tenth. Other letters and padding do not, nor
does anything in a taxonomy tag such as `|d__Bacteria;p__Bacillota;...|`. A window may begin or end inside a tag,
so the tags are found from the window alone. Cost: a few table look-ups per token.
"""

import re

import numpy as np

EOD, PAD = 0, 1
LOWER_CASE_WEIGHT = 0.1
LONGEST_TAG = 2047
SEQUENCE_BYTES = b"ACGTUWSMKRYBDHVNacgtuwsmkrybdhvn-@#"  # IUPAC codes, a gap, and the marks of a splice and a contig

WEIGHTS = np.zeros(256, np.float32)
WEIGHTS[[*b"ACGT", EOD]] = 1
WEIGHTS[[*b"acgt"]] = LOWER_CASE_WEIGHT


def label_weights(labels: np.ndarray) -> np.ndarray:  # [L] -> [L]
    letters = np.minimum(labels, 255).astype(np.uint8)  # an id above the bytes is one more unknown letter
    weights = WEIGHTS.take(letters)
    text = letters.tobytes()
    if text.translate(None, SEQUENCE_BYTES + bytes([EOD, PAD])):  # most windows hold nothing else
        for document in re.finditer(rb"[^\x00\x01]+", text):
            for start, stop in tag_spans(document[0]):
                weights[document.start() + start : document.start() + stop] = 0
    return weights


def tag_spans(text: bytes) -> list[tuple[int, int]]:
    """Where the tags are, in a stretch of one document. Between bars, tags and sequence take turns."""
    before, _, after = text.partition(b"|")
    if not after:  # no bar to go by: it is the inside of a tag if it holds anything that sequence cannot
        in_tag = bool(before.translate(None, SEQUENCE_BYTES))
    elif len(after) == 1:
        in_tag = after not in b"DdRr;"
    else:  # the first bar closes a tag, unless what follows looks like the start of one
        in_tag = not (after[1:2] == b"_" or after[:1] == b";")
    spans, start = [], 0
    for piece in text.split(b"|"):
        in_tag = in_tag and len(piece) <= LONGEST_TAG
        if in_tag:
            spans.append((start, start + len(piece)))
        start += len(piece) + 1
        in_tag = not in_tag
    return spans


def model_ids(ids: np.ndarray) -> np.ndarray:
    """What the model reads and predicts: upper case only, and padding as end-of-document."""
    is_lower = (ids >= ord("a")) & (ids <= ord("z"))
    return np.where(ids == PAD, EOD, ids - is_lower * (ord("a") - ord("A")))


def looks_like_dna(ids: np.ndarray) -> bool:
    """Prose and proteins are about a quarter these letters."""
    return bool(np.isin(ids, [*b"ACGTUNacgtun-", EOD, PAD]).mean() >= 0.4)
