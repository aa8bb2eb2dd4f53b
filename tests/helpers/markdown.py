"""Read the examples in the manual."""

import re

from tests.helpers.paths import REPOSITORY_ROOT


def read_code_blocks(page, language):
    """Return the fenced blocks of `language` in `page`, a path relative to the repository's root."""
    return re.findall(f"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text("utf-8"), re.DOTALL)
