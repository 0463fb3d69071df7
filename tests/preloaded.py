"""What the server that forks the tests' ranks imports, so that no rank has to."""

import gc
from contextlib import suppress
from importlib import import_module

from olmo_resume.launch.local import PRELOADED

ALWAYS = ["pytest", "tests.runs"]
# Jobs import these only if they use the feature. `test_lean.py` and `test_tuned_path.py` show
# that they do.
OPTIONAL = ["torch._inductor.compile_fx", "torchao.float8", "olmo_resume.runs.sinks.tensorboard"]

gc.disable()  # Collections would take a third of the time.
for name in PRELOADED + ALWAYS:
    import_module(name)
version = import_module("torch.version")
if not (version.cuda or version.hip):  # There they may start the GPU, which a fork cannot use.
    for name in OPTIONAL:
        with suppress(ImportError):
            import_module(name)
gc.freeze()
gc.enable()
