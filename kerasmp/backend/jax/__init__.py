"""Implements the backend interfaces for JAX."""
