"""Inner products, sketches and merges of low-rank factors, on NumPy or torch."""
