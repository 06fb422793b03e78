"""Declares the five interfaces through which the rest of the package uses a framework."""
