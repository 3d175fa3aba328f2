"""Runs jobs, and the libraries that we compare with (peers), in processes of their own."""

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from unittest import mock


def in_a_process(job, *arguments, launcher=(), **environment):
    """Call `job(*arguments)` in a new run of this script, which must end in `dispatch`."""
    command = [
        *launcher,
        sys.executable,
        sys.argv[0],
        f"--job={job.__name__}",
        json.dumps(arguments),
    ]
    settings = os.environ | {"FIX_TORCH_ERROR": "0"} | environment  # or Jittor imports PyTorch
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=settings)
    if done.returncode:
        raise SystemExit(
            f"{arguments} failed with status {done.returncode}:\n{done.stderr[-3000:]}"
        )
    return json.loads(done.stdout.rpartition("result: ")[2].splitlines()[0])


def dispatch(main, *jobs):
    named = {f"--job={job.__name__}": job for job in jobs}
    if job := named.get("".join(sys.argv[1:2])):
        print("result:", json.dumps(job(*json.loads(sys.argv[2]))))
    else:
        main()


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


#: With these, PyTorch keeps the memory it frees, as Jittor does.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def start_peer(serve, *arguments, environment=KEEP_MEMORY):
    """Start `serve(pipe, *arguments)`, and return a function from a request to its answer.

    The request None has no answer, and ends the peer.
    """
    os.environ["FIX_TORCH_ERROR"] = "0"
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with mock.patch.dict(os.environ, environment):
        context.Process(target=serve, args=(theirs, *arguments), daemon=True).start()
    theirs.close()

    def ask(request):
        ours.send(request)
        return request and ours.recv()

    return ask


def answer(pipe, step, facts):
    """Answer the requests "step", with the step's seconds, and "facts"."""
    while request := pipe.recv():
        start = time.perf_counter()
        pipe.send((step(), time.perf_counter() - start)[1] if request == "step" else facts())


def spend_no_spare_memory():
    """Keep a Stream from spending a share of the free memory, to measure its minimum."""
    mock.patch("jt_stream.stream.plan.memory.policy.SPARE_SHARE", 0).start()
