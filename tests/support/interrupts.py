"""Raises `KeyboardInterrupt` at a chosen step of the calling thread.

Python acts on a signal when a function starts and after a call has returned. A profile function
sees both, in aiotensor and in every library that it calls.
"""

import os
import sys
import threading
import time


class Interrupt:
    """Interrupts `run(function)` at step `number`. `place` then names the step."""

    def __init__(self, number):
        self._steps_left = number
        self.place = None

    def run(self, function):
        """Call `function`, and return True if it returned rather than being interrupted."""
        # Python discards an exception from a finalizer, so a real Ctrl-C is lost there too.
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
        try:
            sys.setprofile(self._step)
            function()
        except KeyboardInterrupt:
            return False
        finally:
            sys.setprofile(None)
            sys.unraisablehook = hook
        return True

    def _step(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self._steps_left -= 1
            if self._steps_left < 0:
                self.place = (event, frame.f_code.co_qualname, frame.f_lineno)
                raise KeyboardInterrupt  # this also removes the profile function


def resources():
    """Return the process's threads and its number of open descriptors."""
    return set(threading.enumerate()), len(os.listdir("/dev/fd"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
