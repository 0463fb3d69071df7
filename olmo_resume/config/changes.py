"""Which settings differ between two configs, and the class of each."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from olmo_resume.config.dump import plain
from olmo_resume.config.duration import parse_duration
from olmo_resume.config.fields import section_of, settings_of
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.secrets import reconciled
from olmo_resume.errors import ConfigError

Values = Mapping[str, Any]
_UNSTATED = object()
# Between two jobs that both keep the portable promise, these change no bit.
LAYOUT = ("fsdp.sharding_strategy", "fsdp.hybrid_sharding_num_model_replicas", "expert_parallel")
VOCABULARY = ("model.vocab_size", "model.embedding_size")


class Change(NamedTuple):
    key: str
    old: Any
    new: Any
    kind: str  # One of fields.KINDS.

    @property
    def widens_vocabulary(self) -> bool:
        """Such a change makes no other model, since a load adds the rows."""
        return self.key in VOCABULARY and (self.new or 0) > (self.old or 0)


def compare(old: Values, new: Values) -> list[Change]:
    """Compare two results of `config_to_dict` by what they do, not by how they are spelt.

    A key that either side lacks is no change, so `old` may state only a few.
    """
    found, old = [], reconciled(dict(old), dict(new))
    if "seed" in old and "model" in old:  # A whole config, perhaps from before some options came.
        usual = plain(TrainConfig())
        sections = [k for k in usual if isinstance(usual[k], dict) and isinstance(old.get(k), dict)]
        old = {**usual, **old} | {key: usual[key] | old[key] for key in sections}
    for key, kind, before, after in _pairs(TrainConfig, old, new, ""):
        if key.rpartition(".")[0] == "model":
            name = key.removeprefix("model.")
            before = _effective(name, old["model"])
            after = _effective(name, new["model"])
            kind = _model_kind(name, kind, old["model"], new["model"])
        elif key == "data.seed" and (before is not None or after is not None):
            before = old.get("seed", _UNSTATED) if before is None else before
            after = new.get("seed", _UNSTATED) if after is None else after
        elif key == "loss_denominator":
            before = _denominator(old)
            after = _denominator(new)
        if _UNSTATED not in (before, after) and not _same(key, before, after):
            found.append(Change(key, before, after, kind))
    return _by_the_setting_changed(found, old, new)


def _pairs(section: type, old: Values, new: Values, prefix: str) -> Iterator[tuple]:
    for name, setting in settings_of(section).items():
        if name in old and name in new and not setting.rules.obsolete:
            inner = section_of(setting.type)
            if inner and isinstance(old[name], Mapping) and isinstance(new[name], Mapping):
                yield from _pairs(inner, old[name], new[name], f"{prefix}{name}.")
            else:
                yield prefix + name, setting.rules.kind, old[name], new[name]


def _effective(name: str, model: Values) -> Any:
    """A model setting's value, with null replaced by what it stands for."""
    value = model[name]
    try:
        if name in ("multi_query_attention", "mlp_ratio"):
            counted_as = "mlp_hidden_size" if name == "mlp_ratio" else "n_kv_heads"
            return _UNSTATED if counted_as in model else value
        if name == "attention_layer_norm_with_affine" and not model["attention_layer_norm"]:
            return _UNSTATED
        if value is not None:
            return value
        if name == "n_kv_heads":
            return 1 if model.get("multi_query_attention") else model["n_heads"]
        if name == "mlp_hidden_size":
            return model["mlp_ratio"] * model["d_model"]
        if name == "head_dim":
            return model["d_model"] // model["n_heads"]
        if name == "embedding_size":
            return model["vocab_size"]
        if name == "bias_for_layer_norm":
            return model["include_bias"]
    except (KeyError, TypeError):
        pass
    return value


def _denominator(settings: Values) -> str:
    if (given := settings["loss_denominator"]) != "auto":
        return given
    return "targets" if (settings.get("data") or {}).get("packing") else "tokens"


def _model_kind(name: str, declared: str, old: Values, new: Values) -> str:
    if name == "layer_norm_type" and "rms" not in (old[name], new[name]):
        return "training"  # The same norm, in another precision.
    if name == "max_sequence_length" and not (new.get("rope", True) or new.get("alibi", True)):
        return "structural"  # It is the size of the table of learned positions.
    return declared


def _same(key: str, before: Any, after: Any) -> bool:
    if key == "max_duration":
        try:
            return parse_duration(before) == parse_duration(after)
        except ConfigError:
            return before == after
    if key == "stages":
        return _with_file_names(before) == _with_file_names(after)
    if key in ("fused_loss", "data.packing"):
        return bool(before) == bool(after)
    # These two ask for whatever the checkpoint has.
    keeps = (key, after) in (("threads", None), ("device_train_microbatch_size", "auto"))
    return keeps or before == after


def _with_file_names(value: Any, key: str = "") -> Any:
    """The files of a stage may move, as the run's own may."""
    if isinstance(value, dict):
        return {name: _with_file_names(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_file_names(each, key) for each in value]
    return value.rpartition("/")[2] if key.endswith("paths") and isinstance(value, str) else value


def _by_the_setting_changed(found: list[Change], old: Values, new: Values) -> list[Change]:
    """Report a null that follows another setting under the name that the user changed."""
    sources = {
        "model.n_kv_heads": ("multi_query_attention", "n_heads"),
        "model.mlp_hidden_size": ("mlp_ratio", "d_model"),
        "model.head_dim": ("d_model", "n_heads"),
        "model.embedding_size": ("vocab_size",),
        "model.bias_for_layer_norm": ("include_bias",),
    }
    changes: dict[str, Change] = {}
    for change in found:
        name = change.key.removeprefix("model.")
        if change.key in sources and old["model"][name] is None and new["model"][name] is None:
            for source in sources[change.key]:
                before = old["model"].get(source)
                after = new["model"].get(source)
                if before != after:
                    change = Change(f"model.{source}", before, after, change.kind)
                    break
        changes[change.key] = change
    return list(changes.values())
