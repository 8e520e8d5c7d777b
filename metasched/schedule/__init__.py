"""How to compute: schedules, their traces, and the plans and loop programs that follow from them."""
