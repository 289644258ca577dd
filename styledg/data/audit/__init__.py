"""Finding what would make a figure too good: copies, related images and shortcuts."""
