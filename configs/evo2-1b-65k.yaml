# Evo2 1b on one sequence of 65,536 bases per step, which fits one 80 GB GPU.
model_size: 1b
seq_length: 65536
global_batch_size: 1
activation_checkpoint_recompute_num_layers: 1
limit_val_batches: 2
