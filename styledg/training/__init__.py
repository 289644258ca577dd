"""Fitting a model: the probe, and the training loop's parts."""
