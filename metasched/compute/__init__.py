"""What to compute: definitions, workloads and their reference evaluation."""
