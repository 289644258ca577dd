"""InPer's two further tasks."""
