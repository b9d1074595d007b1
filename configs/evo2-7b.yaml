# Evo2 7b, as NeMo defines it. It fits 8 or more GPUs of 80 GB as it is. The other Evo2 presets build on it.
hybrid_override_pattern: SDH*SDHSDH*SDHSDH*SDHSDH*SDHSDH*
hidden_size: 4096
ffn_hidden_size: 11008
num_attention_heads: 32
num_groups_hyena_short: 256
num_groups_hyena_medium: 256  # H layers have a filter per channel
seq_length: 8192
vocab_size: 512
layernorm_epsilon: 1e-6
remove_activation_post_first_layer: true
add_attn_proj_bias: true

lr: 3e-4
warmup_steps: 2500
max_steps: 500000
val_check_interval: 1000
micro_batch_size: 1
activation_checkpoint_recompute_num_layers: 4
