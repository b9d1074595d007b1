"""The settings that say which data a run reads and which of its tokens count in the loss."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from data.sources import parse_data_path, parse_split, read_blend, require_file
from errors import require, user_path


@dataclass(kw_only=True)
class DataSettings:
    data_path: Annotated[
        list[str] | None, "FASTA, text or JSONL files, or .bin/.idx prefixes; to weight them: 0.7 PATH 0.3 PATH"
    ] = None
    dataset_config: Annotated[str | None, "a blend YAML that lists .bin/.idx prefixes with split and weight"] = None
    dataset_dir: Annotated[str | None, "the folder of the blend YAML's relative prefixes"] = None
    mock_data: Annotated[bool, "train on uniformly random tokens"] = False
    split: Annotated[str, "the shares of training, validation and test data"] = "900,50,50"
    json_key: Annotated[str, "the key that holds the text in a JSONL file"] = "text"
    index_mapping_dir: Annotated[str | None, "the cache of prepared files and indices (default: ~/.cache/plait)"] = None
    workers: Annotated[int, "threads that read batches ahead; 0 reads each when it is needed"] = 2

    tokenizer: Annotated[str, "the path of a tokenizer.json; with `bytes`, loaded weights keep their own"] = "bytes"
    vocab_path: Annotated[str | None, "a GPT-2 style vocab.json, given with --merges-path"] = None
    merges_path: Annotated[str | None, "a GPT-2 style merges.txt, given with --vocab-path"] = None
    eod_token: Annotated[str | None, "the BPE token that ends a document (default: <|endoftext|> or its like)"] = None

    eod_mask_loss: Annotated[bool, "no loss where the input is an end-of-document token"] = False
    eod_pad_in_loss_mask: Annotated[bool, "no loss where the label is an end-of-document token"] = False
    reset_position_ids: Annotated[bool, "restart positions at 0 in each document"] = False
    reset_attention_mask: Annotated[bool, "keep attention inside each document"] = False
    dna_loss: Annotated[
        bool | None, "Evo2's masks and lower-case weights (default: on for FASTA, and for Hyena on .bin/.idx)"
    ] = None
    renormalize_loss: Annotated[bool, "divide the DNA loss by the sum of weights, not by the number of tokens"] = True

    @property
    def names_tokenizer(self) -> bool:
        return self.tokenizer != "bytes" or self.vocab_path is not None

    @property
    def cache_dir(self) -> Path:
        if self.index_mapping_dir:
            return user_path(self.index_mapping_dir)
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "plait"

    def check_data(self) -> None:
        """Refuse conflicting settings and missing files, without reading any tokens."""
        sources = {
            "--data-path": self.data_path,
            "--dataset-config": self.dataset_config,
            "--mock-data": self.mock_data,
        }
        given = [flag for flag, value in sources.items() if value not in (None, False)]
        require(len(given) <= 1, f"{' and '.join(given)} each choose the data; give only one")
        require(self.dataset_config or not self.dataset_dir, f"--dataset-dir {self.dataset_dir} needs --dataset-config")
        shares = parse_split(self.split)
        if self.data_path is not None:
            parse_data_path(self.data_path)
        if self.dataset_config is not None:
            require(
                shares == parse_split(DataSettings.split),
                f"--split {self.split} cannot apply to --dataset-config, whose entries name their splits; drop it",
            )
            read_blend(self.dataset_config, self.dataset_dir)

        require(
            (self.vocab_path is None) == (self.merges_path is None),
            "--vocab-path and --merges-path are two halves of one tokenizer; give both",
        )
        if self.vocab_path is not None and self.merges_path is not None:
            require(self.tokenizer == "bytes", f"--tokenizer {self.tokenizer} and --vocab-path conflict; give only one")
            require_file(self.vocab_path, "--vocab-path")
            require_file(self.merges_path, "--merges-path")
        elif self.tokenizer != "bytes":
            require_file(self.tokenizer, "--tokenizer (`bytes`, or a tokenizer.json)")
