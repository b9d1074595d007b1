# The shape of Llama 3.2 1B, with an output matrix of its own.
model_size: llama3-8b
num_layers: 16
hidden_size: 2048
ffn_hidden_size: 8192
init_method_std: 0.02

warmup_steps: 100
max_steps: 1000
val_check_interval: 100
global_batch_size: 8
micro_batch_size: null
