"""The four things that the rest of the package may ask of a framework."""
