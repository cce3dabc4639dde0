"""Make tables, figures and pages from run records alone."""
