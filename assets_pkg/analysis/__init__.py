"""Statistics of a Gram matrix: centring, PCA, factor analysis and their diagnostics. Arrays in, dataclasses out."""
