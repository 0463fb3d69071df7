"""Up to 0.2.0, nothing beside a Megatron or datatrove file was read. Its runs go on that way."""

import shutil

from tests.data.documents import random_chats, write_datatrove, write_megatron
from tests.runs import Lab, assert_same_run


def test_a_run_that_began_without_side_files_never_reads_them(tmp_path):
    """Its checkpoints are as those of a run from which the side files were hidden."""
    (folder := tmp_path / "data").mkdir()
    chats, masks = random_chats(40)  # Each has an EOS in its middle.
    write_megatron(folder / "a", [[chat] for chat in random_chats(40, seed=1)[0]])
    paths = [str(folder / "a.bin"), write_datatrove(folder / "b.ds", chats, masks)]
    lab = Lab(
        tmp_path,
        data={"paths": paths, "generate_doc_lengths": True},
        stages=[
            {"at": 2, "set": {"data.paths": [str(tmp_path / "part-0.npy")]}},
            {"at": 4, "set": {"data.paths": paths}},
        ],
        max_duration=5,
    )
    side_files = "a.idx", "b.ds.index", "b.ds.loss"
    for name in side_files:
        shutil.move(folder / name, tmp_path)
    lab.train("reference", ranks=1)
    lab.train("run", "--stop_at=1", ranks=1)
    for name in side_files:
        shutil.move(tmp_path / name, folder)

    output = lab.resume("run", "--stop_at=3", ranks=1)
    assert "beside 2 file(s)" in output and "an exact continuation" in output
    lab.resume("run", ranks=1)  # From a checkpoint that lists neither.
    assert_same_run(lab / "reference", lab / "run")
