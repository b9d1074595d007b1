# NVIDIA's variant: GELU in every MLP, a skip term in S layers, no bias on attention's output.
model_size: 7b
remove_activation_post_first_layer: false
use_short_conv_bias: true
add_attn_proj_bias: false
