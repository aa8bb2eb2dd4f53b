"""One parser per adapter format. Each converts a list of tensors and a config into an AdapterLayout."""
