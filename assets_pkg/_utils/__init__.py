"""Small utilities that every layer may import. They also run on workers."""
