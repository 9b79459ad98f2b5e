"""Files, frames and arrays to typed columns."""
