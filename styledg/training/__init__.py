"""Fitting a model: the probe, the training loop's parts, and the cache of frozen stages."""
