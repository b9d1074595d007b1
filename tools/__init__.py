"""The `plait` command's verbs."""
