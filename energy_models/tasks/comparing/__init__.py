"""The tasks `same-different` and `rmts`, and the analysis of their models."""
