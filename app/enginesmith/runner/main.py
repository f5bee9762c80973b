"""The process that holds engines, and runs them."""

import logging
import os

from enginesmith.backends.interface import DeviceError
from enginesmith.ipc.runner_messages import FAILED, STUCK, RunnerTask
from enginesmith.runner.loop import RunnerLoop, Stuck
from enginesmith.system.logs import configure_logging
from enginesmith.system.processes import begin_child, keep_freed_memory

log = logging.getLogger("enginesmith.runner.main")


def main() -> None:
    task = begin_child(RunnerTask)
    configure_logging(task.settings, f"runner {task.name}")
    keep_freed_memory()
    status = 1
    try:
        loop = RunnerLoop(task)
        loop.run()
    except EOFError:  # The supervisor has gone.
        pass
    except Stuck as reason:
        log.error("This process ends, as %s", reason)
        status = STUCK
    except DeviceError as error:
        log.error("CUDA failed with %s, which may last until this process ends", error)
        status = FAILED
    except Exception:
        log.exception("The runner failed")
    # Native objects may crash when the interpreter frees them in its own order.
    os._exit(status)
