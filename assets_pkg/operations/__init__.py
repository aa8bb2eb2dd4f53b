"""Operations outside the asset graph: the standalone Gram, export, projection, compare, diff and prune."""
