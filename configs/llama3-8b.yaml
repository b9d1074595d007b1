# Llama 3 8B. Give it Llama 3's tokenizer.json with --tokenizer. For Llama 3.1, add --rope-scaling-factor 8.
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
num_query_groups: 8
seq_length: 8192
vocab_size: 128256
rotary_base: 500000
share_embeddings_and_output_weights: false
init_method_std: 0.01

lr: 3e-4
wd: 0.1
warmup_steps: 2000
max_steps: 100000
val_check_interval: 1000
limit_val_batches: 2
global_batch_size: 512
micro_batch_size: 1
