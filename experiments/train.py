"""Train one model: `python -m experiments.train --config=configs/dsprites.py`."""

from absl import app

from ci_measures.cli import training
from ci_measures.cli.main import guarded
from experiments import keep_flags


def main(argv: list[str]) -> int:
    return guarded(training.run, argv[1:])


if __name__ == "__main__":
    app.run(main, flags_parser=keep_flags)
