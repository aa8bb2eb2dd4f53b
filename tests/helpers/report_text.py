"""Check the text that a reader of the report sees."""

import html
import re

from tests.helpers.golden_results import ASSET_NAMES

HIDDEN_PATTERN = re.compile(r'<(script|style)\b.*?</\1>|<code class="direction".*?</code>', re.DOTALL)
# "1 is ..." and "1 minus ..." describe a value, not a count.
WRONG_PLURAL_PATTERN = re.compile(
    r"(?<![\w.,−/])1 (?!is\b|minus\b|means\b)(?:\w+ )??[a-z]+(?<!s)s\b(?<!\bis)(?<!\bits)"
)


def extract_text(page):
    """Return the text before the provenance, without the names by which directions are exported."""
    markup = HIDDEN_PATTERN.sub("", page.partition('<section id="provenance">')[0])
    markup = re.sub(r"<t[dh]\b[^>]*>|</h\d>", " | ", markup)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def assert_page_is_readable(page):
    """Fail on an internal name, a plural after 1, a flag or code in the findings, or a link without a target."""
    text = extract_text(page)
    assert [name for name in ASSET_NAMES if "_" in name and name in text] == []
    assert re.findall(r"centred_k\d+|shared_initialisation", text) == []
    assert WRONG_PLURAL_PATTERN.findall(text) == []
    findings = extract_text(re.search('<section id="findings">.*?</section>', page, re.DOTALL)[0])
    assert re.findall(r"`|--\w|\bview\b", findings) == []
    markup = HIDDEN_PATTERN.sub("", page)
    assert set(re.findall('href="#(.*?)"', markup)) <= set(re.findall(' id="(.*?)"', markup))
