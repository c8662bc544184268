"""Causal experiments, which need both queries and ingest."""
