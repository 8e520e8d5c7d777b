"""What follows from a schedule: its plan, which a cost model reads, and its loop program, which is lowered."""
