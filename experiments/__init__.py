"""Entry points and studies. They are not part of the wheel."""

from absl import flags


def keep_flags(argv: list[str]) -> list[str]:
    """A flags parser for `absl.app.run` that leaves the flags to the command that `ci-measures` also runs."""
    flags.FLAGS(argv[:1])
    return argv
