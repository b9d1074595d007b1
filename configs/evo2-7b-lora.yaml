# LoRA for Evo2 7b at 8,192 bases, within a 24 GB GPU. Give it the weights with --ckpt-dir.
model_size: 7b
lora_dim: 16

lr: 2e-4
warmup_steps: 20
max_steps: 300
val_check_interval: 50
limit_val_batches: 5
global_batch_size: 8
micro_batch_size: 1
activation_checkpoint_recompute_num_layers: 1
