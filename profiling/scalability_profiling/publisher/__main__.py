"""The process that rank 0 starts: `python -m scalability_profiling.publisher JOB_FOLDER`."""

import os
import sys
from pathlib import Path

from scalability_profiling.spool.handover import write_state
from scalability_profiling.store.settings import configure_process
from scalability_profiling.tracking import describe_error


def main() -> None:
    job_folder = Path(sys.argv[1])
    configure_process()
    try:
        from scalability_profiling.publisher.follow import follow

        follow(job_folder, os.environ["MLFLOW_TRACKING_URI"])
    except Exception as error:  # Nobody reads this process's output, but the ranks read this.
        write_state(job_folder, error=describe_error(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
