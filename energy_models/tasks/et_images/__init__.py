"""Image completion."""
