"""Adds kerasmp's entries to `.keras` and `.weights.h5` files, where plain Keras ignores them."""
