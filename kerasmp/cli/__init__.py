"""The `kerasmp` command."""
