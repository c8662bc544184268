"""Queries over verdicts and ratings. Each public module is one query of the same name."""
