"""From a user's files, frames and arrays to typed columns and to training tasks."""
