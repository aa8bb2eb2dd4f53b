"""Read a zoo with a base model through the `io` package alone, and form its updates."""

import numpy as np

from assets_pkg.io.adapter import Adapter, LoraModule
from assets_pkg.io.base_binding import attach_base_model
from assets_pkg.io.base_weights import read_base_model
from assets_pkg.io.comparability import validate_comparability
from assets_pkg.io.dense_updates import DenseReader
from assets_pkg.io.discovery import discover_adapters
from assets_pkg.io.headers import read_adapter_header
from assets_pkg.io.module_names import align_layouts
from assets_pkg.io.tensors import read_tensor


def read_bound_adapters(zoo_directory, base_directory=None):
    """Return the zoo's adapters, sorted by name, with aligned module names."""
    root = str(zoo_directory)
    base = read_base_model(base_directory) if base_directory else None
    paths = [path.relative_to(zoo_directory).as_posix() for path in zoo_directory.rglob("*") if path.is_file()]
    candidates = discover_adapters(paths, "zoo", base_files=base.list_files_under(root) if base else None)
    layouts = [attach_base_model(read_adapter_header(root, candidate).layout, base) for candidate in candidates]
    adapters = [
        Adapter(candidate.name, root, candidate.weights_files, layout)
        for candidate, layout in zip(candidates, align_layouts(layouts, []), strict=True)
    ]
    validate_comparability(adapters, (), "")
    return adapters


def form_updates(adapter):
    """Return {module name: ΔW} in float64. A dense update is assembled from four blocks."""
    reader = DenseReader()
    updates = {}
    for name, module in adapter.layout.modules.items():
        if isinstance(module, LoraModule):
            lora_a, lora_b, *diagonal = (
                read_tensor(adapter.get_path(tensor.file_index), tensor).reshape(tensor.shape[0], -1).astype(float)
                for tensor in module.stored_tensors
            )
            updates[name] = module.scale * lora_b @ (diagonal[0] * lora_a if diagonal else lora_a)
        else:
            parts = (slice(0, 3), slice(3, None))
            blocks = [
                [reader.form_rows(adapter, name, rows, columns) for columns in parts[: 1 + (module.d_in > 3)]]
                for rows in parts[: 1 + (module.d_out > 3)]
            ]
            updates[name] = np.block(blocks).astype(float)
    return updates
