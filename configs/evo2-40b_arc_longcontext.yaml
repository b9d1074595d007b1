# The shape of Arc's 40b for a context of a million bases. Give the length to train at with --seq-length.
model_size: 40b
ffn_hidden_size: 22528
seq_len_interpolation_factor: 128
