# Evo2 7b at 262,144 bases, laid out for 64 GPUs of 80 GB. To extend a trained 7b, add --ckpt-dir.
model_size: 7b
seq_length: 262144
seq_len_interpolation_factor: 32

lr: 3e-5
warmup_steps: 100
max_steps: 2000
val_check_interval: 200
limit_val_batches: 2
global_batch_size: 16

tensor_parallel_size: 4
context_parallel_size: 16
activation_checkpoint_recompute_num_layers: null
