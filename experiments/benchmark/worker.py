"""Times one case in a process of its own, and prints the result as JSON."""

import json
import resource
import statistics
import sys
import time
import timeit
from pathlib import Path

from experiments.benchmark.cases import CASES

_WARM_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 3.0, 3, 50
_LONG_CALLS = {"simulation": 1, "screen": 1, "parquet": 1, "splitkci": 1}  # warm calls, where one is enough
_TURNS = 30


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Here getrusage would count the parent's peak too.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def measure(case: str, **arguments: object) -> dict[str, float]:
    call = CASES[case](**arguments)
    times: list[float] = []
    cpu_times: list[float] = []
    first_finished, fewest = 0.0, _LONG_CALLS.get(case, _FEWEST_CALLS)
    while len(times) <= fewest or (sum(times[1:]) < _WARM_SECONDS and len(times) <= _MOST_CALLS):
        start, cpu_start = time.perf_counter(), time.process_time()
        call()
        times.append(time.perf_counter() - start)
        cpu_times.append(time.process_time() - cpu_start)
        first_finished = first_finished or time.time()
    warm = {"warm": statistics.median(times[1:]), "cpu": statistics.median(cpu_times[1:]), "warm_calls": len(times) - 1}
    return {"first_finished": first_finished, "first": times[0], **warm, "peak_gb": _peak_bytes() / 1e9}


def take_turns(case: str, contestants: list[str], **arguments: object) -> list[dict[str, float]]:
    """Times that differ by a few percent: the contestants share a process, and the machine's drift."""
    calls = [CASES[case](who=who, **arguments) for who in contestants]
    times = [[timeit.timeit(call, number=1) for call in calls] for _ in range(1 + _TURNS)][1:]
    return [
        {
            "warm": statistics.median(turn[i] for turn in times),
            "warm_calls": _TURNS,
            "ratio": statistics.median(turn[i] / turn[0] for turn in times),
        }
        for i in range(len(calls))
    ]


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    print(json.dumps(take_turns(**request) if "contestants" in request else measure(**request)))
