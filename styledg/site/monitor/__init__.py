"""A site in service: drift, unfamiliar images, explanations, and records over time."""
