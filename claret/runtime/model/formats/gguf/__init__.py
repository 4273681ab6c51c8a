"""GGUF, the format of llama.cpp, translated to and from the terms of transformers."""
