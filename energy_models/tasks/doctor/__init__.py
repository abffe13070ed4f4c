"""Transformer Doctor: the diagnosis of an image classifier, and its treatment."""
