# Evo2 40b. Its rotary base is the one that Arc trained with; NeMo 2.5 has 10000.
model_size: 7b
hybrid_override_pattern: SDH*SDHSDH*SDHSDH*SDHSDH*SDHSDH*SDH*SDHSDH*SDHSDH*
hidden_size: 8192
ffn_hidden_size: 21888
num_attention_heads: 64
num_groups_hyena_short: 512
num_groups_hyena_medium: 512
rotary_base: 1e6
activation_checkpoint_recompute_num_layers: 2
sharding: full  # any number of 80 GB GPUs from 16 on; with tensor or pipeline parallelism, use --sharding optimizer
