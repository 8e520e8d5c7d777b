"""What users call: building, tuning, and reading and writing text. It wires the rest together."""
