"""Checkpoints to read: copies of the golden ones, and small ones made here."""

import dataclasses
import functools
import http.server
import json
import os
import re
import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.checkpoint.source import Description, Source, TensorSpec
from olmo_resume.config import config_from_dict, config_to_dict
from olmo_resume.distributed.shards import Shard
from olmo_resume.model.sizes import buffer_shapes, parameter_shapes
from olmo_resume.progress import Progress
from tests.conftest import ROOT, SHARED, unavailable
from tests.runs import Lab
from tests.s3 import S3

FORMATS = {
    "unsharded": "runs/olmo2/step15-unsharded",
    "safetensors": "checkpoints/safetensors/step15-unsharded",
    "olmo_core": "checkpoints/olmo_core/step15",
    "torch_new": "checkpoints/torch_new/step15",
    "torch_legacy": "checkpoints/torch_legacy/step15",
    "local": "checkpoints/local/step15",
}
SHARDED = list(FORMATS)[2:]

_COMMON = {
    **{"d_model": 32, "n_heads": 4, "n_layers": 2, "mlp_hidden_size": 96},
    **{"vocab_size": 258, "embedding_size": 264, "eos_token_id": 256, "pad_token_id": 257},
    **{"max_sequence_length": 16, "rope": True, "include_bias": False},
    **{"attention_dropout": 0.0, "residual_dropout": 0.0, "embedding_dropout": 0.0},
}
OLMO1 = _COMMON | {"layer_norm_with_affine": False, "clip_qkv": 0.8}
OLMO2 = _COMMON | {
    **{"norm_after": True, "layer_norm_type": "rms", "attention_layer_norm": True},
    **{"layer_norm_eps": 1e-3, "rope_theta": 500, "weight_tying": False},
}


def writable_copy(folder, target):
    shutil.copytree(folder, target, copy_function=shutil.copyfile)
    for path in [target, *target.rglob("*")]:
        path.chmod(0o755)
    return target


def tensors_of(source):
    return {name: source.read(name) for name in source.specs}


def rows_of(source, rank, ranks):
    shards = {}
    for name, spec in source.specs.items():
        each = -(-spec.shape[0] // ranks)
        first, stop = (min(n * each, spec.shape[0]) for n in (rank, rank + 1))
        shards[name] = Shard(torch.full((stop - first, *spec.shape[1:]), 9.0), spec.shape, first)
    return shards


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert found[name].flatten().view(torch.uint8).equal(tensor.flatten().view(torch.uint8)), (
            name
        )


def edit(path, change):
    """Rewrite a file of `torch.save` that the test itself made or copied."""
    content = torch.load(path, weights_only=False)
    change(content)
    torch.save(content, path)


class InMemory(Source):
    """Random weights and moments at step 7."""

    location, format = "memory", "test"

    def __init__(self, model, **settings):
        defaults = {"optimizer": {"name": "adamw"}, "tokenizer": {"identifier": "bytes"}}
        self.config = config_from_dict({"model": model, **defaults, **settings})
        generator = torch.Generator().manual_seed(0)
        self.tensors = {
            f"{kind}/{name}": 0.2 * torch.randn(shape, generator=generator) + (len(shape) == 1)
            for kind in ("model", "exp_avg", "exp_avg_sq")
            for name, shape in parameter_shapes(self.config.model).items()
        }
        for name, shape in buffer_shapes(self.config.model).items():
            self.tensors[f"model/{name}"] = torch.zeros(shape)
        self.specs = {n: TensorSpec(tuple(t.shape), "float32") for n, t in self.tensors.items()}
        self.description = Description(
            Progress(7, 1, 24, 896, 2),
            "run",
            config_to_dict(self.config),
            parts={"optimizer": {"updates": 8, "grad_norm_averages": {}}},
        )

    def read_rows(self, name, start, stop):
        return self.tensors[name][start:stop]

    def rank_state(self, rank):
        return [b"first", b"", b"\xff"][rank] if rank < 3 else None

    def of_kind(self, kind):
        prefix = f"{kind}/"
        return {n.removeprefix(prefix): t for n, t in self.tensors.items() if n.startswith(prefix)}

    def with_parts(self, **parts):
        self.description = dataclasses.replace(self.description, parts=parts)
        return self


class _Files(http.server.SimpleHTTPRequestHandler):
    """Serves ranges, and the two headers that the hub's client asks for."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET(send=False)

    def do_GET(self, send=True):
        self.server.requests.append(self.path)
        try:
            with open(self.translate_path(self.path), "rb") as file:
                content = file.read()
        except OSError:
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", "0")
            return self.end_headers()
        size, asked = len(content), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        self.send_response(206 if asked else 200)
        if asked:
            first, last = int(asked[1]), min(int(asked[2]), size - 1)
            self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
            content = content[first : last + 1]
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{abs(hash(self.path.rpartition("/")[2]))}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        self.wfile.write(content if send else b"")


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(folder):
    """Give the folder's URL on loopback, and the list of paths that are asked for."""
    with _Server(("127.0.0.1", 0), functools.partial(_Files, directory=folder)) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.requests
        finally:
            server.shutdown()


def train_in_classic(checkpoint, strategy, scratch, *last_step, cwd):
    """Go on from the checkpoint with the real ai2-olmo, which saves its last step in `scratch`."""
    python = Path(os.environ.get("OLMO_CLASSIC_PYTHON", ROOT / ".venv-classic/bin/python"))
    if not python.exists():
        unavailable(f"classic OLMo is not at {python}; run scripts/classic_env.sh")
    scratch.mkdir()
    driver = Path(__file__).with_name("classic_driver.py")
    command = [python.absolute(), driver, checkpoint, strategy, scratch, *map(str, last_step)]
    # It makes an S3 client at each save, and uses none.
    env = os.environ | S3("http://127.0.0.1:9").environment
    env.pop("AWS_PROFILE", None)
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=cwd, env=env)
    assert done.returncode == 0, done.stderr


class GoldenLab(Lab):
    """Trains a golden run's config, from that run's folder, and saves under `folder`."""

    def __init__(self, folder, run):
        self.folder, self.run, self.config, self._starts = folder, run, run / "config.yaml", 0
        lines = (run / "metrics.jsonl").read_text().splitlines()
        self.expected = [json.loads(line) for line in lines]

    def start(self, name, *overrides, **options):
        return super().start(name, *overrides, folder=self.run, **options)

    def assert_follows(self, name, first, last=None):
        """The run's rows are OLMo's, to rounding."""
        expected, indices = self.expected[first - 1 : last], self.indices(name)
        for theirs, ours in zip(expected, self.rows(name), strict=True):
            assert ours["step"] == theirs["step"]
            # OLMo's log lists one rank's instances after the other's.
            assert sorted(indices[ours["step"]]) == sorted(theirs["indices"])
            assert ours["throughput/total_tokens"] == theirs["tokens_seen"]
            for key, their_key, tolerance in [
                ("optim/learning_rate_group0", "lr", 1e-12),
                ("train/CrossEntropyLoss", "ce_loss", 3e-6),
                ("train/ZLoss", "z_loss", 3e-6),
                ("optim/total_grad_norm", "total_grad_norm", 1e-3),
            ]:
                if theirs.get(their_key) is not None:
                    wanted = pytest.approx(theirs[their_key], rel=tolerance, abs=0)
                    assert ours[key] == wanted, (ours["step"], key)
        final = SHARED / "olmo/golden/runs" / self.run.name / "final_model.safetensors"
        if last is None and (SHARED / "olmo").is_dir():  # The last weights are too large to commit.
            source = open_checkpoint(self / name)
            gaps = [(source.read(f"model/{n}") - t).flatten() for n, t in load_file(final).items()]
            close = (torch.cat(gaps).abs() <= 2e-4).double().mean()
            lion = source.description.config["optimizer"]["name"] == "lionw"
            assert close >= (0.99 if lion else 1)  # In LionW a sign can flip.
