"""Which fused kernels may run here, and which of them do."""

import os
from collections.abc import Callable, Collection

import torch

from olmo_resume.errors import UserError
from olmo_resume.kernels import adamw, digests, loss, norms, sums
from olmo_resume.kernels.kernel import Kernel

# Each kernel, and its check against its plain twin.
CHECKS: dict[Kernel, Callable[[torch.device], None]] = {
    sums.add_rows: sums.check,
    norms.largest_exponents: norms.check_exponents,
    norms.fixed_point_squares: norms.check_squares,
    digests.digest: digests.check,
    adamw.adamw_update: adamw.check,
    loss.cross_entropy: loss.check_cross_entropy,
    loss.add_product: loss.check_product,
}
NAMES = tuple(kernel.name for kernel in CHECKS)
# These equal their twins only to rounding, so a checkpoint records whether they ran.
ROUNDING = (adamw.adamw_update.name, loss.cross_entropy.name, loss.add_product.name)


def wanted(device: torch.device) -> tuple[str, ...]:
    """All on a GPU and none on a CPU, unless the environment says otherwise."""
    setting = os.environ.get("OLMO_RESUME_KERNELS") or "auto"
    if setting not in ("auto", "plain", "fused"):
        raise UserError(f"OLMO_RESUME_KERNELS is {setting!r}. Set it to auto, plain or fused.")
    return NAMES if setting == "fused" or (setting == "auto" and device.type == "cuda") else ()


def only_plain() -> bool:
    return os.environ.get("OLMO_RESUME_KERNELS") == "plain"


def use(names: Collection[str]) -> None:
    """From now on this process calls these kernels, and the plain twins of the others."""
    for kernel in CHECKS:
        kernel.is_fused = kernel.name in names
