"""Run-time values, their operators, and the builder that those emit IR through."""
