"""Find installed fonts for the characters that Matplotlib's own font lacks, such as those of Japanese names."""

import logging
from functools import cache

logger = logging.getLogger("lora_atlas")

DEFAULT_FONT_FAMILY = "DejaVu Sans"
MAX_LISTED_CHARACTERS = 10
# Its glyphs are the boxes that stand for missing ones.
PLACEHOLDER_FONT_NAME = "LastResort"

_reported_characters: set[str] = set()


def find_fallback_families(text: str) -> list[str]:
    """Register and return the font families that `text` needs besides DEFAULT_FONT_FAMILY.

    Logs a warning, once for each character, if no installed font has its glyph.
    """
    from matplotlib import font_manager

    characters = {character for character in text if not character.isascii() and character.isprintable()}
    characters -= _find_covered_characters(font_manager.findfont(DEFAULT_FONT_FAMILY), characters)
    families = []
    for path in _list_font_paths() if characters else []:
        if covered_characters := _find_covered_characters(path, characters):
            families.append(_register_font(path))
            characters -= covered_characters
            if not characters:
                break
    if new_characters := sorted(characters - _reported_characters):
        _reported_characters.update(new_characters)
        logger.warning(
            "No installed font has the characters %r, so PNG and PDF figures show boxes instead. Install a font that "
            "has them (for Chinese, Japanese and Korean: `apt install fonts-noto-cjk`), and save the report again.",
            "".join(new_characters[:MAX_LISTED_CHARACTERS]),
        )
    return families


@cache
def _list_font_paths() -> list[str]:
    """Return the system's fonts, regular sans-serif first. Matplotlib's cached list lacks newly installed ones."""
    from matplotlib.font_manager import findSystemFonts

    paths = [path for path in findSystemFonts() if PLACEHOLDER_FONT_NAME not in path]
    return sorted(paths, key=lambda path: ("Sans" not in path, "Regular" not in path, len(path), path))


def _find_covered_characters(path: str, characters: set[str]) -> set[str]:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(path)
    except OSError, RuntimeError:  # not a font that FreeType can scale
        return set()
    return {character for character in characters if font.scalable and font.get_char_index(ord(character))}


@cache
def _register_font(path: str) -> str:
    from matplotlib.font_manager import fontManager
    from matplotlib.ft2font import FT2Font

    fontManager.addfont(path)
    return FT2Font(path).family_name
