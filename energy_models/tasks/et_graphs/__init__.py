"""The tasks on graphs: `et-graphs` and `et-anomaly`."""
