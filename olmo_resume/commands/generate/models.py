"""A checkpoint as a model that continues ids: that of `transformers`, or else its own."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from olmo_resume.checkpoint.source import Source
from olmo_resume.commands.export.writing import open_any, tokenizer_beside, write_for_transformers
from olmo_resume.commands.generate.sampling import Sampling, require_finite
from olmo_resume.compat.ema import WithEMA
from olmo_resume.compat.huggingface.experts import moved_biases
from olmo_resume.compat.huggingface.mapping import family_of
from olmo_resume.compat.huggingface.origin import find_origin
from olmo_resume.compat.huggingface.settings import to_hf_config
from olmo_resume.compat.huggingface.writer import write_for_text
from olmo_resume.compat.olmo.writer import config_of
from olmo_resume.compat.output import weight_names
from olmo_resume.compat.tokenizer_choice import choose_tokenizer
from olmo_resume.compat.torch_file import LazyTensor
from olmo_resume.config import ModelConfig, TrainConfig
from olmo_resume.config.consent import require_consent, typed_in, with_variables
from olmo_resume.config.loader import with_overrides
from olmo_resume.distributed.world import local_device
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.model.build import build_spec
from olmo_resume.model.custom.huggingface import FROM_TRANSFORMERS
from olmo_resume.model.sizes import learns_positions
from olmo_resume.storage import hub
from olmo_resume.storage.files import redact

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelChoice:
    checkpoint: str
    overrides: Sequence[str] = ()
    ema: str | None = None
    dtype: str | None = None
    tokenizer: str | None = None
    force: bool = False
    import_code: bool = False


class Model(ABC):
    """Making one reads no weights. It writes the tokenizer and the stop ids of an export."""

    embeddings: int
    length: int | None  # The longest text that it was made for.

    @abstractmethod
    def continue_ids(self, prompt: list[int], sampling: Sampling, stops: list[int]) -> list[int]:
        """The new ids, with the stop id that ended them, if one did."""


def open_model(choice: ModelChoice, folder: Path) -> Model:
    """`folder` must be new or empty."""
    source = open_any(choice.checkpoint)
    source = source if choice.ema is None else WithEMA(source, choice.ema)
    hub.pin(source.description.environment.get("hub", {}))
    config = _settings(source, choice)
    named = choice.tokenizer or tokenizer_beside(source, choice.checkpoint)
    kind = TransformersModel if _fits_transformers(source, config.model) else OwnModel
    return kind(source, config, replace(choice, tokenizer=named), folder)


def _settings(source: Source, choice: ModelChoice) -> TrainConfig:
    """The checkpoint's, any of which a fork's model may read, less what only trains."""
    saved = config_of(source)
    config = with_overrides(saved, choice.overrides) if choice.overrides else saved
    if not config.model.custom and replace(config, model=saved.model) != saved:
        raise UserError("Only overrides of `model` act on a sample. Leave out the others.")
    config = replace(
        config,
        stages=[],
        optimizer=replace(config.optimizer, custom=None),
        context_parallel=1,
        compile=None,
        float8=None,
        activation_checkpointing=None,
    )
    where = redact(source.location)
    if not choice.import_code:
        require_consent(config, where, typed_in(choice.overrides))
    if not config.model.custom:
        return config
    return with_variables(config, where, needed=("model",), consent=choice.import_code)


def _fits_transformers(source: Source, model: ModelConfig) -> bool:
    if model.custom:  # A user's wrapper of such a model may change its logits.
        return model.custom.name == FROM_TRANSFORMERS
    try:
        to_hf_config(model, family_of(model), "float32")
    except ConfigError:
        return False
    if moved_biases(source, model):
        return False
    if not find_spec("transformers"):
        log.info("With `pip install transformers`, long samples of this model are much quicker.")
        return False
    return True


class TransformersModel(Model):
    """What `from_pretrained` makes of the export, whose weights never reach the disk."""

    def __init__(
        self, source: Source, config: TrainConfig, choice: ModelChoice, folder: Path
    ) -> None:
        self._tensors: dict[str, LazyTensor] = {}
        write_for_transformers(
            source,
            config,
            folder,
            tokenizer=choice.tokenizer,
            dtype=choice.dtype,
            force=choice.force,
            write_tensors=lambda _, tensors: self._tensors.update(tensors),
        )
        import transformers

        self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        of_text = self._config.get_text_config()
        self.embeddings = of_text.vocab_size
        self.length = getattr(of_text, "max_position_embeddings", None)
        self._can_go_further = hasattr(of_text, "rope_parameters")

    def continue_ids(self, prompt: list[int], sampling: Sampling, stops: list[int]) -> list[int]:
        from transformers import GenerationConfig, LogitsProcessorList

        if self.length and not self._can_go_further:
            sampling = replace(sampling, max_tokens=self._room(len(prompt), sampling.max_tokens))
        model = self._load()
        ids = torch.tensor([prompt], device=local_device())
        model.generation_config = GenerationConfig(
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else None,
            **sampling.for_transformers(),
        )
        torch.manual_seed(sampling.seed % 2**64)
        found = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=LogitsProcessorList([_checked]),
        )
        return found[0, len(prompt) :].tolist()

    def _room(self, used: int, wanted: int) -> int:
        assert self.length is not None
        if used >= self.length:
            raise UserError(
                f"The prompt has {used:,} tokens, and the model only {self.length:,} positions. "
                "Shorten it."
            )
        return min(wanted, self.length - used)

    def _load(self) -> Any:
        import transformers

        transformers.logging.disable_progress_bar()
        architecture: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self._config)]
        weights = {name: _read(tensor) for name, tensor in self._tensors.items()}
        model = architecture.from_pretrained(
            None,
            config=self._config,
            state_dict=weights,
            dtype="auto",
            experts_implementation="eager",  # The default takes only some widths.
        )
        return model.to(local_device())


def _read(tensor: LazyTensor) -> Tensor:
    content = bytearray().join(tensor.chunks())
    return torch.frombuffer(content, dtype=getattr(torch, tensor.dtype)).reshape(tensor.shape)


def _checked(_: Tensor, logits: Tensor) -> Tensor:
    require_finite(logits)
    return logits


class OwnModel(Model):
    """The module that was trained. It keeps no cache, so each token takes a whole pass."""

    def __init__(
        self, source: Source, config: TrainConfig, choice: ModelChoice, folder: Path
    ) -> None:
        model = config.model
        tokenizer = choose_tokenizer(source, model, choice.tokenizer, force=choice.force)
        origin = find_origin(source, model, tokenizer.folder, force=choice.force)
        write_for_text(folder, source, model, tokenizer, origin)
        self._source, self._spec = source, build_spec(config)
        self._dtype = getattr(torch, choice.dtype or "float32")
        self._refuse_other_shapes()
        self.embeddings = model.embedding_rows
        self.length = (origin.as_published(model) if origin else model).max_sequence_length
        self._window = self.length if model.custom or learns_positions(model) else 0

    def _refuse_other_shapes(self) -> None:
        source, ours = self._source, self._spec.shapes.weights
        saved = {f"model/{n}": source.specs[f"model/{n}"].shape for n in weight_names(source)}
        for name in sorted(ours | saved):
            if ours.get(name) != saved.get(name):
                raise ConfigError(
                    f"{redact(source.location)} holds another model than {self._spec.name}: "
                    f"{name.removeprefix('model/')} is {saved.get(name, 'absent')} there and "
                    f"{ours.get(name, 'absent')} here. Use the code and the settings that "
                    "trained it."
                )

    @torch.no_grad()
    def continue_ids(self, prompt: list[int], sampling: Sampling, stops: list[int]) -> list[int]:
        device = local_device()
        self._load(device)
        ids = torch.tensor(prompt, device=device)
        torch.manual_seed(sampling.seed % 2**64)
        for _ in range(sampling.max_tokens):
            with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
                logits = self._spec.forward(ids[None, -self._window :], labels=None, loss=None)
            assert isinstance(logits, Tensor)
            require_finite(logits[0, -1])
            ids = torch.cat([ids, sampling.choose(logits[0, -1], ids)])
            if int(ids[-1]) in stops:
                break
        return ids[len(prompt) :].tolist()

    def _load(self, device: torch.device) -> None:
        module, read = self._spec.module, self._source.read
        filled = {
            empty: nn.Parameter(read(f"model/{name}").to(device, self._dtype), empty.requires_grad)
            for name, empty in module.named_parameters()
        }
        for name, empty in list(module.named_parameters(remove_duplicate=False)):  # Ties too.
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, filled[empty])
        for name in self._spec.shapes.buffers:
            module.get_buffer(name).copy_(read(f"model/{name}"))
        module.to(device).eval()
