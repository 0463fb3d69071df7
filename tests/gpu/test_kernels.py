"""The cases that run in Triton's interpreter, on a real device."""

import pytest

from tests.kernels.cases import *  # noqa: F403

pytestmark = pytest.mark.gpu
