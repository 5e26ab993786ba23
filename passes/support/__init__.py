"""Analyses and rewriting tools that several passes share."""
