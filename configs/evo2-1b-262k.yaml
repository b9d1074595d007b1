# Evo2 1b on one sequence of 262,144 bases per step, which fits one 80 GB GPU.
model_size: 1b-65k
seq_length: 262144
activation_checkpoint_recompute_num_layers: 5
nested_recompute: true
