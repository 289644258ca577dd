"""From files on disk to batches: image files, the caches, the named data sets and the demo set."""
