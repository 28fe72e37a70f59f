"""Find weights. `Problem` measures heads on rows; each `Route` is one way to minimise on it."""
