"""What the hardware offers: targets, tensor-core atoms, TMA, and how registers and shared memory are shared out."""
