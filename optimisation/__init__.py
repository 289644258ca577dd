"""The work behind training: optimisers, steps, the linear probe, checkpoints, and the checks around them."""
