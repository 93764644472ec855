"""Time a command from a small parent, since a child's peak memory starts at its parent's."""

import json
import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    output = subprocess.check_output(sys.argv[1:], stdin=subprocess.DEVNULL, text=True)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(json.dumps({"seconds": seconds, "gigabytes": peak * 1024 / 1e9, "output": output}))
