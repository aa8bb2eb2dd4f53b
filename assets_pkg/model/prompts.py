"""The prompts on which a model is steered: the defaults, or a user's file."""

import json
from pathlib import Path

from assets_pkg.errors import InputError
from assets_pkg.io.delimited_text import read_text

MAX_PROMPTS_BYTES = 10_000_000
PROMPT_KEYS = ("prompt", "text")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

# Each is a request followed by the start of an answer, so that a model without a chat template also continues it.
DEFAULT_PROMPTS = (
    "Describe an ordinary morning. When I woke up,",
    "Explain how bread is made. The first step is",
    "Give advice to someone who is moving to a new city. My advice is",
    "Tell a short story. Once, in a small town,",
    "Say what you think about working in a team. I think that",
    "Plan a free weekend. On Saturday we could",
    "Reply to a friend who has asked for help. Thank you for",
    "Explain why the seasons change. The reason is",
)


def read_prompts(path: Path) -> list[str]:
    """Return the prompts in a file of one prompt per line, of JSON, or of JSON Lines.

    JSON is a list, or an object with the list under "prompts". Each item is a string, or an object with the string
    under one of PROMPT_KEYS. Blank prompts are skipped, and whitespace around a line is removed.

    Raises:
        InputError: If the file is unreadable, is invalid JSON, or has no prompt.
    """
    text = read_text(path, MAX_PROMPTS_BYTES)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    items = _parse_json_items(path, text, lines)
    prompts = lines if items is None else [_get_prompt(path, index, item) for index, item in enumerate(items)]
    if not (prompts := [prompt for prompt in prompts if prompt.strip()]):
        raise InputError(f"{path} has no prompt; expected one per line, or a JSON list of strings.")
    return prompts


def _parse_json_items(path: Path, text: str, lines: list[str]) -> list[object] | None:
    """Return None for plain text, whose lines may start with a bracket too, as in `[INST]`."""
    is_named_json = path.suffix.lower() in JSON_SUFFIXES
    starts_as_json = "".join(text[:200].split()).startswith(('["', "[{", '{"', "[]"))
    if not lines or not (is_named_json or starts_as_json):
        return None
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return [json.loads(line) for line in lines]
        except ValueError, RecursionError:
            raise InputError(
                f"{path} is not valid JSON: {error}. Correct it, or write one prompt per line in a .txt file."
            ) from None
    if isinstance(document, dict):
        document = document.get("prompts", document)
    return document if isinstance(document, list) else [document]


def _get_prompt(path: Path, index: int, item: object) -> str:
    prompt = next((item[key] for key in PROMPT_KEYS if key in item), None) if isinstance(item, dict) else item
    if not isinstance(prompt, str):
        raise InputError(
            f"Item {index + 1} of {path} is {json.dumps(item)[:60]}; expected a string, or an object with a string "
            'under "prompt" or "text".'
        )
    return prompt
