"""Passes over the weights: partitioned into shards, run on an engine, and cached by content hash."""
