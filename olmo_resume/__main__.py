import sys

from olmo_resume.commands.main import main

if __name__ == "__main__":
    sys.exit(main())
