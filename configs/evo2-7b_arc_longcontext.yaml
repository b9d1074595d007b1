# The shape of Arc's 7b for a context of a million bases. Give the length to train at with --seq-length.
model_size: 7b
ffn_hidden_size: 11264
seq_len_interpolation_factor: 128
