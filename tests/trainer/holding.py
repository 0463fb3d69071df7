"""A callback that saves whatever it is given."""

from olmo_resume import Callback


class Holding(Callback):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
