"""Run a grid of configs: `python -m experiments.sweep --config=configs/dsprites.py`."""

from absl import app

from ci_measures.cli import sweeping
from ci_measures.cli.main import guarded
from experiments import keep_flags


def main(argv: list[str]) -> int:
    return guarded(sweeping.run, argv[1:])


if __name__ == "__main__":
    app.run(main, flags_parser=keep_flags)
