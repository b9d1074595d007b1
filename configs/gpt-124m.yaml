# GPT-2 small, with the settings of NeMo's GPT pretraining script. Give it GPT-2's tokenizer.json with --tokenizer.
num_layers: 12
hidden_size: 768
num_attention_heads: 12
seq_length: 2048
vocab_size: 50257
normalization: LayerNorm
activation: gelu
add_bias_linear: true
position_embedding_type: learned_absolute
init_method_std: 0.023
hidden_dropout: 0.1
attention_dropout: 0.1

lr: 6e-4
adam_beta2: 0.999
warmup_steps: 100  # NeMo's script keeps the rate constant: --warmup-steps 0 --min-lr 6e-4
max_steps: 5000
val_check_interval: 500
limit_val_batches: 2
global_batch_size: 32
