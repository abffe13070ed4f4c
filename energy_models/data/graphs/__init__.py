"""Graphs: sets of small ones with a label each, and large networks with a label for each node."""
