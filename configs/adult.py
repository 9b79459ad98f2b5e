"""Adult (Barry Becker and Ronny Kohavi, UCI repository, CC BY 4.0).

Predict whether income is above $50,000, with equal error rates for both sexes. Give the file with
`--config.task.path=adult.data`. The seed picks the split.
"""

from ml_collections import ConfigDict

from ci_measures.training import default_config

_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation", "relationship"),
    *("race", "sex", "capital-gain", "capital-loss", "hours-per-week", "native-country", "income"),
)


def get_config() -> ConfigDict:
    config = default_config()
    config.task.update(
        name="table", names=_COLUMNS, target=("income",), protected=("sex",), use_protected=False, drop_missing=True
    )
    return config


def get_sweep() -> list[dict[str, list]]:
    seeds = {"seed": [0, 1, 2]}
    return [
        {"regularizer.name": ["constraint"], **seeds},
        {"regularizer.name": ["none", "reweight", "group_dro"], "optimizer.weight_decay": [0.05, 0.5, 5], **seeds},
    ]
