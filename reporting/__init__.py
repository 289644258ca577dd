"""From saved results to statistics, tables, figures and pages."""
