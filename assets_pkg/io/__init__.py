"""Readers and writers for adapter files, label files and Gram files."""
