"""The real olmo-resume trainer, paused before it loads each batch."""

import sys

from benchmarks.peers.turn import Turn
from olmo_resume import train
from olmo_resume.config import load_config
from olmo_resume.data.loader import Loader
from olmo_resume.model.sizes import parameter_count


def main() -> int:
    turn, load = Turn(parameter_count(load_config(sys.argv[1], sys.argv[2:]).model)), Loader.load

    def load_in_turn(*arguments, **keywords):
        turn.wait()
        return load(*arguments, **keywords)

    Loader.load = load_in_turn
    code = train.main(sys.argv[1:])
    if code == 0:
        turn.report(finished=True)
    return code


if __name__ == "__main__":
    sys.exit(main())
