"""Tuned forms of the hot energies. Each equals a plain formula in `energy_models.energies`."""
