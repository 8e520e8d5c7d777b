"""What ATen's calls mean, as definitions. A few dozen are written here, and PyTorch decomposes the others into them."""
