"""Recognize, by their names, the checkpoints and final adapters of training runs."""

import posixpath
import re
from typing import NamedTuple

# A whole path component, as in Trainer's checkpoint-500, torchtune's epoch_2 and verl's global_step_100.
COUNTER_EXPRESSION = r"(checkpoint|ckpt|epoch|(global_)?steps?|iter(ation)?)[-_]?\d+"
CHECKPOINT_COMPONENT_PATTERN = re.compile(
    rf"(^|/)((tmp-|checkpoint[-_])?{COUNTER_EXPRESSION}([-_]{COUNTER_EXPRESSION})?|\d+_adapters)(?=/|$)"
)
# kohya's -000004 and -step00000500, and ai-toolkit's _000000250. Requiring the zero padding excludes dates.
CHECKPOINT_SUFFIX_PATTERN = re.compile(r"(-00\d{4}|-step\d{6,}|_00\d{7})(?=(_[^/]*)?$)")
# At the top of a zoo, a name such as `final_exam` is a member's, so only generic words may accompany `final` there.
GENERIC_WORD_EXPRESSION = r"(model|adapter|lora|checkpoint|ckpt|weights)"
FINAL_COMPONENT_PATTERN = re.compile(
    rf"(/([^/]*[-_])?final([-_][^/]*)?|(^|/)({GENERIC_WORD_EXPRESSION}[-_])?(final|last)([-_]{GENERIC_WORD_EXPRESSION})*)$"
)
# TRL saves a frozen copy of the initial adapter under this name, inside the directory of the trained one.
REFERENCE_DIRECTORY = "ref"


class CheckpointName(NamedTuple):
    """The parts of a name, split at its last checkpoint marker.

    Attributes:
        run: The name without that marker.
        counter_kind: The marker without its numbers. Counters of different kinds, as epochs and steps, have no order.
        counters: The numbers in the marker, such as (1, 500) for `epoch_1_step_500`.
        is_top_level: Whether the marker is in the first component of the path.
    """

    run: str
    counter_kind: str
    counters: tuple[int, ...]
    is_top_level: bool

    @property
    def is_temporary(self) -> bool:
        """Whether Trainer has yet to rename the directory, which it does once the checkpoint is complete."""
        return self.counter_kind.startswith("tmp-")


def parse_checkpoint_name(name: str, *, is_file_stem: bool) -> CheckpointName | None:
    """Split `name` at its last checkpoint marker, or return None. Only a file's stem can have a numbered suffix."""
    matches = list(CHECKPOINT_COMPONENT_PATTERN.finditer(name))
    if is_file_stem:
        matches += CHECKPOINT_SUFFIX_PATTERN.finditer(name)
    if not matches:
        return None
    match = matches[-1]
    return CheckpointName(
        run=(name[: match.start()] + name[match.end() :]).lstrip("/"),
        counter_kind=re.sub(r"\d+", "", match[0]).lstrip("/"),
        counters=tuple(map(int, re.findall(r"\d+", match[0]))),
        is_top_level="/" not in name[: match.end()],
    )


def get_run_name(name: str) -> str:
    """Return an adapter's name without its checkpoint markers, which identifies its training run."""
    return CHECKPOINT_SUFFIX_PATTERN.sub("", strip_checkpoint_components(name))


def strip_checkpoint_components(path: str) -> str:
    """Return `path` without components such as `checkpoint-500`."""
    return CHECKPOINT_COMPONENT_PATTERN.sub("", path).lstrip("/")


def get_output_directory(path: str) -> str | None:
    """Return the part of `path` before its first checkpoint component, or None if it has none."""
    match = CHECKPOINT_COMPONENT_PATTERN.search(path)
    return path[: match.start()] if match else None


def strip_final_component(path: str) -> str:
    """Return `path` without a last component such as `final` or `final_model`."""
    return FINAL_COMPONENT_PATTERN.sub("", path)


def get_reference_parent(directory: str) -> str | None:
    """Return the parent of a directory that is named like TRL's reference adapter, or else None."""
    parent, name = posixpath.split(directory)
    return parent if name == REFERENCE_DIRECTORY else None
