# Evo2 1b. It trains on one 80 GB GPU without recompute; for less memory, recompute every 5 layers as NeMo does.
# The schedule suits a first run on a few genomes.
model_size: 7b
hybrid_override_pattern: SDH*SDHSDH*SDHSDH*SDHSDH*
hidden_size: 1920
ffn_hidden_size: 5120
num_attention_heads: 15
num_groups_hyena_short: 128
num_groups_hyena_medium: 128

warmup_steps: 100
max_steps: 1000
val_check_interval: 100
global_batch_size: 8
micro_batch_size: null
activation_checkpoint_recompute_num_layers: null
