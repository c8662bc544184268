"""Queries over activations. Each public module is one query of the same name."""
