# A short fine-tuning of every weight. The model comes from --ckpt-dir.
lr: 2e-5
warmup_steps: 20
max_steps: 300
val_check_interval: 50
limit_val_batches: 5
global_batch_size: 8
