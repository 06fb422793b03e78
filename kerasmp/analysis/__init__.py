"""Reports on a model without changing it, through `diagnose`, `summary` and `compare`."""
