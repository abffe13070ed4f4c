"""The tasks that classify images: `classify` and `sort-of-clevr`."""
