"""What kerasmp adds to `.keras` and `.weights.h5` files, in entries that Keras passes over."""
