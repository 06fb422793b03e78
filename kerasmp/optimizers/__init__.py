"""What users hand to `compile`."""
