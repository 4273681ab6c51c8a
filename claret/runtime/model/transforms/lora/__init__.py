"""LoRA adapters: their place in a graph, and the files that hold them."""
