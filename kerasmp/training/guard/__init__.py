"""`NumericsGuard`: undoes bad batches, cures overflows and stops a stuck run."""
