"""What the stages share: their flags, what those select, which jobs are left, and what is printed."""
