"""Implements `compare`, which trains a model briefly under each policy and measures it."""
