"""The `ci-measures` command."""
