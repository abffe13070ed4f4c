"""The task `et-text`: modelling text, character by character."""
