"""Checkpoints of timm, which transformers loads inside a wrapper whose config is timm's own."""

from typing import Any


def is_checkpoint(settings: Any) -> bool:
    """By the contents of its config.json."""
    return isinstance(settings, dict) and "pretrained_cfg" in settings


def is_config(config: Any) -> bool:
    return getattr(config, "model_type", None) == "timm_wrapper"


def architecture_of(config: Any) -> str:
    """The config names no class. A backbone is published with no classes."""
    return "TimmWrapperForImageClassification" if config.num_labels else "TimmWrapperModel"


def drop_repeated_arguments(config: Any) -> None:
    """timm saves a fine-tuned network's `num_classes` among its arguments, and transformers passes that itself."""
    if config.model_args:
        config.model_args.pop("num_classes", None)


def channels_of(config: Any) -> int:
    return config.pretrained_cfg.get("input_size", [3])[0]
