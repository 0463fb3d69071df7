"""Says at the start what would make the run, or its scores, mean less than they seem to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from olmo_resume.checkpoint.source import Source
from olmo_resume.config import TrainConfig, stage_configs
from olmo_resume.config.in_force import StageConfig
from olmo_resume.config.meaning import doubtful
from olmo_resume.data import checks
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.model.custom.huggingface import published_at
from olmo_resume.trainer.data.files import TrainingData
from olmo_resume.trainer.evaluation.evaluators import Evaluator, build_evaluators, indexes_of
from olmo_resume.trainer.preflight.tokenizers import TokenizerCheck


@dataclass(kw_only=True)
class DataCheck:
    stage: StageConfig
    data: TrainingData
    evaluators: Sequence[Evaluator]
    engine: TransformerEngine
    warn: Callable[..., None]

    def run(self, source: Source | None) -> None:
        """Check this stage, and later ones with other data or evaluators. Collective.

        `source` is where the weights were loaded from.
        """
        stage = self.stage
        data = self.data
        world = self.data.files.world
        found, ids = doubtful(stage_configs(stage.declared)), TokenizerCheck(stage.config)

        def check(config: TrainConfig, scorers: Sequence[Evaluator]) -> None:
            training = data.files.index_of(config)
            with world.raise_on_all_ranks():
                if world.rank == 0:
                    found.extend(
                        checks.against_settings(training, config.data, config.model, "data")
                    )
                    found.extend([*ids.train_on(training), *ids.score_tasks(config)])
                    for number, index in indexes_of(scorers).items():
                        own, key = config.evaluators[number], f"evaluators.{number}.data"
                        found.extend(ids.score_on(index))
                        found.extend(checks.against_settings(index, own.data, config.model, key))
                        found.extend(checks.against_training(index, training, own.label))

        with world.raise_on_all_ranks():
            if world.rank == 0:
                ids = self._meet_the_data(source, found)
        data.files.tokenizer = world.broadcast(ids.known)
        check(stage.config, self.evaluators)
        for later in (*stage.each_changing("data"), *stage.each_changing("evaluators")):
            check(later, build_evaluators(later, world, data.files.packs))
        for line in dict.fromkeys(found):
            self.warn("%s", line)

    def _meet_the_data(self, source: Source | None, found: list[str]) -> TokenizerCheck:
        """Compare the weights with this stage's files, and add the warnings to `found`."""
        config, index = self.stage.config, self.data.index
        if source is None:
            published = next(iter(published_at(self.engine.model.module)), None)
            ids, only_data = TokenizerCheck.of_new_model(config, published), published is None
        elif only_data := source.description.data_index.fingerprint == index.fingerprint:
            ids = TokenizerCheck.of_same_data(config, source)
        else:
            ids = TokenizerCheck.of_checkpoint(config, source)
        if not index.tokenizer and not only_data:
            found.extend(ids.against_name())
        found.extend([*ids.train_on(index, only_data=only_data), *ids.note_on_name(index)])
        return ids
