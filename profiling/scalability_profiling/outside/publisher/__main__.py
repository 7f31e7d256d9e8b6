"""The process that rank 0 starts to publish its job. Its argument is the job's folder."""

import os
import sys
from pathlib import Path

from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.spool.handover import write_state
from scalability_profiling.shared.store.settings import configure_process


def main() -> None:
    job_folder = Path(sys.argv[1])
    configure_process()
    try:
        from scalability_profiling.outside.publisher.follow import follow

        follow(job_folder, os.environ["MLFLOW_TRACKING_URI"])
    except Exception as error:  # Nobody reads this process's output, but the ranks read this.
        write_state(job_folder, error=describe_error(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
