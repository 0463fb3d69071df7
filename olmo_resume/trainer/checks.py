"""Says at the start what would make the run, or its scores, mean less than they seem to."""

from collections.abc import Callable

from olmo_resume.config import TrainConfig, stage_configs
from olmo_resume.config.meaning import doubtful
from olmo_resume.data import checks
from olmo_resume.trainer.data import TrainingData
from olmo_resume.trainer.evaluation.evaluators import Evaluator, build_evaluators, surveys_of
from olmo_resume.trainer.stages import Stages


def check_meaning(
    stages: Stages, data: TrainingData, evaluators: list[Evaluator], warn: Callable[..., None]
) -> None:
    """Check this stage, and later ones with other data or evaluators. Collective."""
    world, found = data.world, doubtful(stage_configs(stages.declared))

    def check(config: TrainConfig, scorers: list[Evaluator]) -> None:
        training = data.survey_of(config)
        with world.together():
            if world.rank == 0:
                found.extend(checks.against_settings(training, config.data, config.model, "data"))
                found.extend(checks.against_configured_tokenizer(training, config))
                for number, survey in surveys_of(scorers).items():
                    own, key = config.evaluators[number], f"evaluators.{number}.data"
                    found.extend(checks.against_settings(survey, own.data, config.model, key))
                    found.extend(checks.against_training(survey, training, own.label))

    check(stages.config, evaluators)
    for later in (*stages.each_changing("evaluators"), *stages.each_changing("data")):
        check(later, build_evaluators(later, world))
    for line in dict.fromkeys(found):
        warn("%s", line)
