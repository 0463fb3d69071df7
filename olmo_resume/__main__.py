import sys

from olmo_resume.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
