"""The name by which users' copies of the first release's `train.sbatch` start a node."""

import sys

from olmo_resume.launch.node import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
