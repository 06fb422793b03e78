"""Finds what breaks a model in 16 bits, and a cure."""
