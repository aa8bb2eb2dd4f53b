"""What runs the base model. It needs the extra `model`, which is imported only inside functions."""
