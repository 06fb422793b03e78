"""Implements the backend interfaces for PyTorch."""
