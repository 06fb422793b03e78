"""Implements the backend interfaces for TensorFlow."""
