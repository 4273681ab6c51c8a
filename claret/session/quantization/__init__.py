"""Profile-guided int8 quantization."""
