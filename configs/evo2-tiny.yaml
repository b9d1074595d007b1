# Evo2's design, small enough to train on a laptop in a minute or two.
model_size: test
hidden_size: 64
ffn_hidden_size: 176
num_attention_heads: 4
num_groups_hyena_short: 4
num_groups_hyena_medium: 4
seq_length: 256

lr: 5e-3
warmup_steps: 20
max_steps: 400
val_check_interval: 100
limit_val_batches: 10
