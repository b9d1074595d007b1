"""The samples of a run. Sample i is a function of the data, the seed and i, so any rank can read any of them.

This file joins the pieces: the token files of each split, their order, and the rule that turns a window into a
sample. It refuses, before the first step, whatever would make that rule or a validation meaningless.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data import dna
from data.blend import Blend, blended_windows
from data.cache import digest, excerpt
from data.indexed import Sequences
from data.order import Windows
from data.parts import Part, open_splits
from data.settings import DataSettings
from data.sources import SPLITS
from data.tokenizer import Tokenizer
from errors import UserError, require


@dataclass(frozen=True)
class LossRule:
    """How a window becomes a sample; see `loader.make_batch`. Stored fingerprints hash its repr, so keep that."""

    eod: int = 0
    dna: bool = False
    renormalize: bool = True
    mask_eod_inputs: bool = False
    mask_eod_labels: bool = False
    reset_positions: bool = False
    reset_attention: bool = False


@dataclass(frozen=True)
class RandomWindows:
    """--mock-data, drawn as NeMo draws it."""

    seq_length: int
    vocab_size: int
    split: int
    length: int

    def __len__(self) -> int:
        return self.length

    def read(self, index: int) -> tuple[np.ndarray, str]:
        random = np.random.default_rng([index, self.split] if self.split else index)
        return random.integers(self.vocab_size, size=self.seq_length + 1), "the mock data"


Order = Windows | Blend | RandomWindows


@dataclass(frozen=True)
class Samples:
    """Segments, one after another. Each has an order of its own, so adding one never changes those before it."""

    segments: Sequence[int]  # the number of samples in each
    order: Callable[[int, int], Order]  # of a segment and a lap: an order shorter than its segment is drawn again
    vocab_size: int
    rule: LossRule
    workers: int

    def __len__(self) -> int:
        return sum(self.segments)

    def __getitem__(self, index: int) -> np.ndarray:  # [L+1]
        if not 0 <= index < len(self):
            raise IndexError(f"sample {index} of {len(self)}")
        segment = 0
        while index >= self.segments[segment]:
            index -= self.segments[segment]
            segment += 1
        lap, index = divmod(index, len(self.order(segment, 0)))
        window, file = self.order(segment, lap).read(index)
        for token in (window.min(), window.max()):
            if not 0 <= token < self.vocab_size:
                raise UserError(
                    f"{file} holds the token id {token}, outside the model's vocabulary of {self.vocab_size}; "
                    "use the tokenizer that made the file, or raise --vocab-size"
                )
        return window


@dataclass(frozen=True)
class Corpus:
    train: Samples
    validation: Samples | None
    summary: str
    fingerprint: str
    builtin: bool


def open_corpus(
    settings: DataSettings,
    tokenizer: Tokenizer,
    *,
    seq_length: int,
    vocab_size: int,
    seed: int,
    hyena: bool,
    train_samples: Sequence[int],
    validation_samples: int,
) -> Corpus:
    require(0 <= seed < 2**32, f"--seed {seed} is outside 0 to {2**32 - 1}")
    name, splits = open_splits(settings, tokenizer)
    rule = LossRule(
        eod=tokenizer.eod,
        dna=tokenizer.is_bytes and wants_dna_loss(settings, splits[0], hyena),
        renormalize=settings.renormalize_loss,
        mask_eod_inputs=settings.eod_mask_loss,
        mask_eod_labels=settings.eod_pad_in_loss_mask,
        reset_positions=settings.reset_position_ids,
        reset_attention=settings.reset_attention_mask,
    )
    if rule.mask_eod_inputs or rule.mask_eod_labels or rule.reset_positions or rule.reset_attention:
        for part in splits[0]:
            check_eod(part.sequences, tokenizer.eod)

    def samples(split: int, segments: Sequence[int]) -> Samples:
        if settings.mock_data:
            windows = RandomWindows(seq_length, vocab_size, split, sum(segments))
            return Samples([len(windows)], lambda segment, lap: windows, vocab_size, rule, settings.workers)
        check_size(settings, SPLITS[split], splits[split], seq_length)
        order = orders(splits[split], tuple(segments), seq_length, seed, settings.cache_dir)
        return Samples(tuple(segments), order, vocab_size, rule, settings.workers)

    validation = samples(1, [validation_samples]) if validation_samples else None
    sizes = [f"{sum(p.sequences.count_tokens() for p in parts):,} {split}" for split, parts in zip(SPLITS, splits)]
    summary = f"random tokens below {vocab_size}" if settings.mock_data else f"{name}: {', '.join(sizes)} tokens"
    contents = [[(part.content, part.weight, digest(part.sequences.lengths)) for part in parts] for parts in splits]
    return Corpus(
        train=samples(0, train_samples),
        validation=validation,
        summary=summary + (", DNA loss" if rule.dna else ""),
        fingerprint=digest(vocab_size if settings.mock_data else contents, seq_length, seed, rule),
        builtin=not (settings.data_path or settings.dataset_config or settings.mock_data),
    )


def orders(
    parts: list[Part], segments: Sequence[int], seq_length: int, seed: int, cache: Path
) -> Callable[[int, int], Order]:
    """The order of each segment and lap. The very first has the run's own seed, and so is Megatron's."""
    files, weights = [part.sequences for part in parts], [part.weight for part in parts if part.weight]

    @functools.lru_cache(len(segments) + 2)
    def order(segment: int, lap: int) -> Order:
        own_seed = (seed, segment, lap) if segment or lap else seed
        return blended_windows(files, weights or None, seq_length, segments[segment], own_seed, cache)

    for segment in np.flatnonzero(segments).tolist():
        order(segment, 0)  # now, and not in the middle of training
    return order


def wants_dna_loss(settings: DataSettings, parts: list[Part], hyena: bool) -> bool:
    if settings.dna_loss is not None:
        return settings.dna_loss
    votes = {kind == "fasta" or (kind == "tokens" and hyena) for part in parts for kind in part.formats}
    require(len(votes) <= 1, "--data-path mixes DNA with other data; choose --dna-loss or --no-dna-loss for all of it")
    if True not in votes:
        return False
    for file in (part.sequences for part in parts if len(part.sequences.tokens)):
        require(
            dna.looks_like_dna(excerpt(file.tokens, 16)),
            f"{file.name} does not look like DNA, and the DNA loss counts only A, C, G and T; "
            "add --no-dna-loss to count every token, or --dna-loss to keep it",
        )
    return True


def check_eod(file: Sequences, eod: int) -> None:
    """Masks and resets would silently go by the wrong token if the file came from another tokenizer."""
    lasts = [file[index][-1].item() for index in range(min(len(file), 100)) if len(file[index])]
    if len(lasts) >= 10 and len(set(lasts)) == 1 and lasts[0] not in (eod, dna.PAD):
        raise UserError(
            f"the documents of {file.name} end in id {lasts[0]}, but the tokenizer's end-of-document id is {eod}; "
            "give the --tokenizer that made the file"
        )


def check_size(settings: DataSettings, split: str, parts: list[Part], seq_length: int) -> None:
    way_out = f"add data, lower --seq-length, or give it more of --split {settings.split}"
    if settings.dataset_config:
        way_out = f"list enough {split} data in {settings.dataset_config}"
    if split == "validation":
        way_out += "; --limit-val-batches 0 turns validation off"
    require(parts, f"there is no {split} split; {way_out}")
    for file in (part.sequences for part in parts):
        require(
            file.count_tokens() > seq_length,
            f"the {split} split of {file.name} has {file.count_tokens():,} tokens in {len(file):,} sequences, "
            f"and one sample needs {seq_length + 1:,}; {way_out}",
        )
