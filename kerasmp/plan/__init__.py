"""Reads and changes the dtype policies of a built model."""
