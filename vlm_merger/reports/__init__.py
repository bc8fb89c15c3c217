"""Statistics, tables, figures and pages."""
