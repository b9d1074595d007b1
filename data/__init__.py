"""From files to batches. In reading order:

settings, sources   what the user asked for: paths, weights, splits
indexed             Megatron's .bin/.idx token files
parts               any input as the token files of each split
order, blend        which window of which file is sample i
corpus, loader      the samples of a run; a rank's micro-batches, read ahead
dna                 Evo2's loss weights
records, tokenizer, prepare, genome, cache    raw FASTA, text and JSONL into token files, once
yaml_file, variants the other files that users write: YAML, and VCF for scoring
"""
