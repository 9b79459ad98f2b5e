"""What the trainer is given to learn: rows, their encoding, and their split into sets."""
