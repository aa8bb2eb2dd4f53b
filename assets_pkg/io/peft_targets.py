"""Name modules in a PEFT config so that they are found under any version of transformers.

Where transformers has renamed a model's modules or fused its experts, PEFT converts an adapter's tensor keys, but not
the paths in its config. A target is a suffix, and one that matches nothing is ignored, so every spelling is listed.
"""

import re
from collections.abc import Iterable, Mapping

# One projection of one expert, which transformers 5 stores in a parameter shared by all experts of the layer.
EXPERT_PATTERN = re.compile(r"(?P<layer>(.+\.)?)(?P<suffix>experts\.\d+\.(?P<projection>\w+))")
# A multimodal model nests this wrapper differently from one version to the next.
LEADING_WRAPPER_PATTERN = re.compile(r"^model\.(?=.*\.\d+\.|embed_tokens$)")
TRANSFORMERS_RENAMES = (
    (re.compile(r"(?<![^.])language_model\.model\."), "language_model."),
    (re.compile(r"^language_model\.(?=lm_head)"), ""),
    (re.compile(r"(?<![^.])(vision|text)_model\.(?=(encoder|embeddings|head)\.)"), ""),
    (re.compile(r"\.block_sparse_moe\."), ".mlp."),
)


def list_targets(names: Iterable[str]) -> list[str]:
    """Return the entries of `target_modules` or `target_parameters` that select `names`."""
    targets = []
    for name in names:
        if expert := EXPERT_PATTERN.fullmatch(name):
            # PEFT maps a path without the expert's index to the fused parameter. It scans the model once per target,
            # so the separate experts are not listed per layer.
            targets += [expert["suffix"], *_list_spellings(f"{expert['layer']}experts.{expert['projection']}")]
        else:
            targets += _list_spellings(name)
    return list(dict.fromkeys(targets))


def build_rank_pattern(ranks: Mapping[str, int], default_rank: int) -> dict[str, int]:
    """Return the `rank_pattern` for `ranks`, in which all separately stored experts must have one rank."""
    expert_ranks = {rank for name, rank in ranks.items() if EXPERT_PATTERN.fullmatch(name)}
    ranks_by_suffix = {
        suffix: rank
        for name, rank in ranks.items()
        if not EXPERT_PATTERN.fullmatch(name)
        for suffix in _list_spellings(name)
    }
    overridden_suffixes = {suffix for suffix, rank in ranks_by_suffix.items() if rank != default_rank}
    rank_pattern = {}
    # The first matching key wins, so a name precedes any other that is its suffix.
    for suffix in sorted(ranks_by_suffix, key=len, reverse=True):
        if any(suffix.split(".", depth)[-1] in overridden_suffixes for depth in range(suffix.count(".") + 1)):
            # PEFT turns a router from a module into the parameter `weight`.
            rank_pattern[rf"{re.escape(suffix)}(\.weight)?"] = ranks_by_suffix[suffix]
    for rank in expert_ranks - {default_rank}:
        rank_pattern |= {r"experts\.(\d+\.\w+|down_proj)": rank, r"experts\.gate_up_proj": 2 * rank}
    return rank_pattern


def _list_spellings(name: str) -> list[str]:
    new_name = name
    for pattern, replacement in TRANSFORMERS_RENAMES:
        new_name = pattern.sub(replacement, new_name)
    return list(dict.fromkeys(LEADING_WRAPPER_PATTERN.sub("", spelling) for spelling in (name, new_name)))
