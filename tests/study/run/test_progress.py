"""The estimate of the time that a run has left."""

import subprocess
import sys
from unittest import mock

from jt_stream.study.run.progress import Pace


def test_work_during_which_a_compiler_ran_is_not_timed():
    with mock.patch("jt_stream.study.run.progress.time") as clock:
        clock.monotonic.side_effect = [0, 300, 302, 500, 504]
        pace, estimates = Pace(), []
        for compiles in (True, False, True, False):
            if compiles:
                subprocess.run([sys.executable, "-c", "sum(range(10**6))"], check=True)
            pace.note(10)
            estimates.append(pace.time_for(300))
    assert estimates == ["", "01:00 left", "01:00 left", "01:30 left"]
