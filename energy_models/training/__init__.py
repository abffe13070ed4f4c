"""The one training loop, with its devices, checkpoints and run folder. It knows no particular task."""
