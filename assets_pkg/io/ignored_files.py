"""Summarize the weights files that were listed and not used."""

from collections import defaultdict
from collections.abc import Sequence

from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.io.discovery import CHECKPOINT_REASONS, FULL_MODEL_REASON

MAX_PATHS_PER_REASON = 3
CHECKPOINT_REMEDY = "To make checkpoints members, set `checkpoints = true` or name them in `include`."
FULL_MODEL_REMEDY = "With `--base-model`, a full model in a directory of its own is a member."


def format_ignored_files(ignored_files: Sequence[tuple[str, str]]) -> str:
    """Count the (path, reason) pairs, name the first few paths for each reason, and say how to keep checkpoints."""
    paths_by_reason = defaultdict(list)
    for path, reason in ignored_files:
        paths_by_reason[reason].append(path)
    groups = [
        f"{format_truncated_list(paths, MAX_PATHS_PER_REASON)} ({reason})" for reason, paths in paths_by_reason.items()
    ]
    remedy = "" if paths_by_reason.keys().isdisjoint(CHECKPOINT_REASONS) else f" {CHECKPOINT_REMEDY}"
    if FULL_MODEL_REASON in paths_by_reason:
        remedy += f" {FULL_MODEL_REMEDY}"
    return f"Ignored {format_count(len(ignored_files), 'weights file')}: {'; '.join(groups)}.{remedy}"
