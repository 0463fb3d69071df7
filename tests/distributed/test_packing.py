import json
import math
import random
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch

from olmo_resume.distributed.packing import pack, unpack
from olmo_resume.errors import UserError


def reloaded(state):
    packed = pack(state, str, "It", True)
    room = unpack(json.loads(json.dumps(packed)), torch.device("cpu"), None)
    for name, shard in room.tensors.items():
        shard.local.copy_(packed.tensors[name].local)
    return room.finish()


@pytest.mark.parametrize(
    "value",
    [
        [1, 1.0, True, None, "text", -0.0, math.nan, 1 << 200],
        {(1, "a"): {2: (3,)}, "$tuple": {"$tensor": "x"}, "$tensors": {}},
        [Counter({30: 2}), OrderedDict(b=1, a=2), deque([1, 2], 3), {1, 2}, b"\0\xff"],
        [torch.Size([2]), torch.bfloat16, np.float32(0.1), np.bool_(True), np.float64(2)],
        [torch.tensor(3), torch.ones(0, 2), torch.ones(2).bfloat16(), torch.ones(3)[0].expand(2)],
        [random.Random(0).getstate(), np.random.RandomState(0).get_state()],
    ],
)
def test_state_comes_back_with_its_own_types(value):
    assert repr(reloaded({"value": value})) == repr({"value": value})


def test_tensors_keep_their_strides_and_their_identity_and_none_takes_anothers_name():
    by_columns = torch.arange(6.0).view(2, 3).T
    found = reloaded({"a": by_columns, "b": [by_columns], 1: torch.ones(1), "1": torch.zeros(1)})
    assert found["a"].stride() == (1, 3) and found["a"].equal(by_columns)
    assert found["b"][0] is found["a"]
    assert (found[1].item(), found["1"].item()) == (1, 0)


@pytest.mark.parametrize("value", [print, np.array(["a"]), torch.ones(1, dtype=torch.complex64)])
def test_what_cannot_be_saved_is_named(value):
    with pytest.raises(UserError, match="It cannot be saved: its inner/0 "):
        reloaded({"inner": [value]})
