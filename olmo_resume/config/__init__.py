"""Typed settings under classic OLMo's names, read from YAML and the command line."""

from olmo_resume.config.dump import config_to_dict, config_to_yaml
from olmo_resume.config.loader import config_from_dict, load_config
from olmo_resume.config.reading.yaml_reader import read_yaml
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.sections import (
    CheckpointConfig,
    CompileConfig,
    DataConfig,
    EvaluatorConfig,
    FSDPConfig,
    ModelConfig,
    OptimizerConfig,
    SpikesConfig,
)
from olmo_resume.config.stages import stage_configs

__all__ = [
    "CheckpointConfig",
    "CompileConfig",
    "DataConfig",
    "EvaluatorConfig",
    "FSDPConfig",
    "ModelConfig",
    "OptimizerConfig",
    "SpikesConfig",
    "TrainConfig",
    "config_from_dict",
    "config_to_dict",
    "config_to_yaml",
    "load_config",
    "read_yaml",
    "stage_configs",
]
