"""A new site: embed its images once, then fit, answer and assess on the arrays."""
