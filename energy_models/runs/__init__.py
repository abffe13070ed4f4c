"""Runs as users meet them: training one, opening one, and reporting on them."""
