"""OLMo-core's `Float8Config` as our `float8`."""

import re
from fnmatch import fnmatch

from olmo_resume.compat.layers import Parts
from olmo_resume.compat.olmo_core.configs import Findings, Json, shown
from olmo_resume.model.float8 import ALIGNMENT

KEY = "train_module.float8_config"
# Of torchao's settings, those that leave the formats and what a scale covers as they are.
_SAME_RECIPE = (
    "_CLASS_ enable_fsdp_float8_all_gather round_scales_to_power_of_2 pad_inner_dim emulate "
    "force_recompute_fp8_weight_in_bwd gemm_config_output gemm_config_grad_input "
    "gemm_config_grad_weight"
)


def translate(section: Json | None, parts: Parts, findings: Findings) -> Json | None:
    if not section or not section.get("enabled", True):
        return None
    recipe = section.get("ao_recipe") or "tensorwise"
    others = _others(section, "_CLASS_ enabled ao ao_recipe modules_to_ignore")
    others += _others(section.get("ao") or {}, _SAME_RECIPE)
    if others or recipe not in ("tensorwise", "rowwise"):
        problem = f"sets {others[0]}" if others else f"has the recipe {shown(recipe)}"
        findings.refuse(KEY, problem, "train without float8, unless you set it")
        return None
    in_bf16 = _linears_in_bf16(parts, section.get("modules_to_ignore") or [])
    if all(in_bf16.values()):
        findings.notes.append(
            f"Its float8 is left out: it ignores each layer, or skips it for a width that is no "
            f"multiple of {ALIGNMENT}."
        )
        return None
    findings.notes.append(
        "It trains in float8, with scales of our own, so steps agree with OLMo-core's only to "
        "fp8's rounding. Pass --float8=null to go on in bfloat16."
    )
    return {"recipe": recipe, "exclude": _patterns(in_bf16)}


def _others(section: Json, known: str) -> list[str]:
    return [key for key, value in section.items() if key not in known.split() and value]


def _linears_in_bf16(parts: Parts, ignored: list[str]) -> dict[str, bool]:
    """For each of our blocks' linear modules, whether OLMo-core left out any of its parts."""
    return {
        ours.removeprefix("transformer.").removesuffix(".weight"): any(
            name.removesuffix(".weight") in ignored or any(size % ALIGNMENT for size in shape)
            for name, shape in theirs.items()
        )
        for ours, theirs in parts.items()
        if ".blocks." in ours and all(len(shape) == 2 for shape in theirs.values())
    }


def _patterns(in_bf16: dict[str, bool]) -> list[str]:
    """One for all blocks, where they agree."""
    patterns = []
    for name in filter(in_bf16.__getitem__, in_bf16):
        general = re.sub(r"\.\d+\.", ".*.", name)
        alike = all(left for other, left in in_bf16.items() if fnmatch(other, general))
        patterns.append(f"*{general if alike else name}")
    return list(dict.fromkeys(patterns))
