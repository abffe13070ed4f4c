"""Vision transformers from Hugging Face checkpoints."""
