# The tour's run: three steps of the default model, a tiny Llama, on the text of the licence.
data_path: LICENSE
accelerator: cpu
max_steps: 3
warmup_steps: 0
global_batch_size: 8
limit_val_batches: 0
disable_checkpointing: true  # or a second run of a command would resume the first
