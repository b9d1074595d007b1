# The first eight layers of Llama 3 8B, which fit one 80 GB GPU.
model_size: llama3-8b
num_layers: 8

warmup_steps: 100
max_steps: 1000
val_check_interval: 100
global_batch_size: 8
