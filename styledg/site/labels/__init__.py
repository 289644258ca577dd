"""Labels: their files, which images are asked for, what they correct and what they measure."""
