"""Sample the factor that is non-zero before training, which identifies an adapter's initialization."""

import re
from functools import lru_cache

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.hashing import compute_digest
from assets_pkg.io.adapter import AdapterLayout, DenseModule, Module, TensorInfo
from assets_pkg.io.canonical_names import get_canonical_name
from assets_pkg.io.formats.pairs import TensorLoader
from assets_pkg.io.tensors import get_head_and_tail

HASH_SELECTED_MODULE_COUNT = 8
MAX_SAMPLED_MODULE_TYPES = 16
SAMPLED_ELEMENT_COUNT = 256
INDEX_PATTERN = re.compile(r"[0-9]{1,9}")
LYCORIS_ROLE_PATTERN = re.compile(r"(hada|lokr)_w\w+")
PREFIX_PATTERN = re.compile(r"^\D*(?=\d)")  # everything before the first digit, which is normally the layer index


def sample_initialization(layout: AdapterLayout, load_tensor: TensorLoader, *, is_mica: bool) -> dict[str, Array]:
    """Return 1-D samples of a few modules, under keys that do not depend on how a name is spelled.

    One factor starts at zero and holds what was learned; the other changes little, and is the one sampled. That is
    lora_A, except in embeddings and with MiCA, where it is lora_B. LoHa and LoKr are comparable only with their
    own kind. PiSSA and full fine-tunes have no random initialization, and AdaLoRA's is pruned, so they have no sample.

    Args:
        layout: The adapter's modules.
        load_tensor: Reads one of the adapter's tensors.
        is_mica: Whether the config has `init_lora_weights="mica"`.
    """
    samples = {}
    for sample_key, module in _select_sampled_modules(layout).items():
        if isinstance(module, DenseModule):
            if tensor := module.initialization:
                role = LYCORIS_ROLE_PATTERN.search(tensor.key)
                key = f"{sample_key}:{role[0]}:{tensor.shape[-1]}" if role else sample_key
                samples[key] = _read_first_elements(tensor, SAMPLED_ELEMENT_COUNT, load_tensor)
        elif module.diagonal:
            continue
        elif is_mica:
            # The last column is the base weight's last singular vector at every rank.
            column_count = module.lora_b.shape[1]
            rows = _read_first_elements(module.lora_b, SAMPLED_ELEMENT_COUNT * column_count, load_tensor)
            samples[sample_key] = rows[column_count - 1 :: column_count].copy()
        else:
            factor = module.lora_b if _is_embedding(module) else module.lora_a
            samples[sample_key] = _read_first_elements(factor, SAMPLED_ELEMENT_COUNT, load_tensor)
    return samples


@lru_cache(maxsize=16)
def _select_sampled_modules(layout: AdapterLayout) -> dict[str, Module]:
    """Select modules such that two adapters with overlapping targets sample a common one, the most reliable first.

    The last layer of each module type serves adapters that target different types. The names with the lowest hashes
    serve those that target different layers.
    """
    # An embedding is sampled only as a last resort: the rows of its lora_B, and so its sample, depend on the rank.
    candidates = {name: module for name, module in layout.modules.items() if not _is_embedding(module)}
    modules = {
        PREFIX_PATTERN.sub("", get_canonical_name(name)): module
        for name, module in (candidates or layout.modules).items()
    }
    indices = {name: [int(index) for index in INDEX_PATTERN.findall(name)] for name in modules}
    last_name_by_type = {INDEX_PATTERN.sub("", name): name for name in sorted(modules, key=indices.__getitem__)}
    module_types = sorted(last_name_by_type, key=compute_digest)[:MAX_SAMPLED_MODULE_TYPES]
    names = sorted(modules, key=compute_digest)[:HASH_SELECTED_MODULE_COUNT]
    names += [last_name_by_type[module_type] for module_type in module_types]
    # One seed gives the first layer the same values under different targets, although all later layers differ.
    first_layer = min(name_indices[:1] for name_indices in indices.values())
    names.sort(key=lambda name: indices[name][:1] in (first_layer, [0]))
    # d_in separates the towers of a multimodal model, whose names differ only in the prefix.
    return {f"{name}:{modules[name].d_in}": modules[name] for name in names}


def _is_embedding(module: Module) -> bool:
    """Return whether PEFT initialized the module as an embedding. MLX-LM draws an embedding's lora_a at random."""
    if isinstance(module, DenseModule):
        return module.layer_type == "embedding"
    return "lora_embedding_A" in module.lora_a.key and not module.lora_a.is_transposed


def _read_first_elements(tensor: TensorInfo, element_count: int, load_tensor: TensorLoader) -> Array:
    """Return at most `element_count` elements, in row-major order."""
    if tensor.is_transposed:
        return load_tensor(tensor).ravel()[:element_count].copy()
    head, _ = get_head_and_tail(tensor, element_count)
    return load_tensor(head)
