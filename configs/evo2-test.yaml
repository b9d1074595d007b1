# The first four layers of Evo2 7b.
model_size: 7b
hybrid_override_pattern: SDH*

warmup_steps: 100
max_steps: 1000
val_check_interval: 100
global_batch_size: 8
micro_batch_size: null
activation_checkpoint_recompute_num_layers: null
