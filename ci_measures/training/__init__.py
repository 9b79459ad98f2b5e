"""The trainer: Flax models, tasks, the step, the loop and the run folder."""
