"""The papers' figures. `protocols` makes each one's table of numbers, and `drawing` reads only that table."""
