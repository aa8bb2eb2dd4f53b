"""The Python API. `public` lists what `import lora_atlas` offers, and each command calls one of these functions."""
