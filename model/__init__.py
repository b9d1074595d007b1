"""One decoder for GPT, Llama and Evo2. Start with decoder.py.

Shapes: B sequences of length L make T = B*L tokens, each d wide. A heads of width e, MLP width F, vocabulary V,
K filter taps. Under context parallelism, L and T are this rank's part.
"""
