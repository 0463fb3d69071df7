import json
import math
from dataclasses import replace

import pytest

from olmo_resume.checkpoint.manifest import decode, read_manifest, seal
from olmo_resume.commands.common import as_json, as_size
from olmo_resume.errors import CheckpointError, DamagedCheckpointError
from tests.checkpoint.make_format1 import FIXTURE

ODD = {"values": [math.nan, math.inf, -math.inf, 1.5, "nan"]}


@pytest.fixture
def manifest():
    return read_manifest(str(FIXTURE / "run/step3"))


def test_it_is_strict_json_and_keeps_every_float(manifest):
    content = replace(manifest, description=replace(manifest.description, parts=ODD)).encode()
    json.loads(content, parse_constant=pytest.fail)
    assert repr(decode(content, "here").description.parts) == repr(ODD)


def test_an_unknown_dtype_asks_for_an_upgrade(manifest):
    rest = manifest.encode().partition(b"\n")[2]
    with pytest.raises(CheckpointError, match=r"float4.*Upgrade") as raised:
        decode(seal(rest.replace(b'"dtype": "float32"', b'"dtype": "float4"')), "here")
    assert not isinstance(raised.value, DamagedCheckpointError)


def test_commands_print_strict_json_and_binary_sizes():
    assert json.loads(as_json(ODD)) == {"values": ["nan", "inf", "-inf", 1.5, "nan"]}
    assert [as_size(size) for size in (0, 1023, 3 << 29)] == ["0 B", "1023 B", "1.5 GiB"]
