"""What classification and segmentation share when they train: optimisers, steps and checkpoints."""
