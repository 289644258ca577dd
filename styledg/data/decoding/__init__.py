"""From a file to the pixels that the network gets."""
