"""Times one case in a process of its own, and prints the result as JSON."""

import json
import resource
import statistics
import sys
import time

from experiments.benchmark.cases import CASES

_WARM_SECONDS, _MOST_CALLS = 3.0, 50


def measure(case: str, **arguments: object) -> dict[str, float]:
    call = CASES[case](**arguments)
    times: list[float] = []
    first_finished = 0.0
    while len(times) < 2 or (sum(times[1:]) < _WARM_SECONDS and len(times) <= _MOST_CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        first_finished = first_finished or time.time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    warm = {"warm": statistics.median(times[1:]), "warm_calls": len(times) - 1}
    return {"first_finished": first_finished, "first": times[0], **warm, "peak_gb": peak / 1e9}


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
