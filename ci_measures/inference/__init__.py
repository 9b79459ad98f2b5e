"""Tests of conditional independence: the default, the published ones, their nulls and the result."""
