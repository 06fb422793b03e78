"""`kerasmp selftest`: checks each feature on this machine's device, and times whole fits."""
