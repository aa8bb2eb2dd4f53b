"""Locate the base model through an engine, and bind adapters' headers to it."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from assets_pkg._utils.hashing import compute_digest
from assets_pkg.compute.base_model_task import read_base_headers
from assets_pkg.compute.executor import ShardExecutor, SourceSignatures
from assets_pkg.compute.sources import ListedCandidate
from assets_pkg.compute.tasks import HeaderResult
from assets_pkg.config import SelectionOptions
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import AdapterLayout, DenseModule
from assets_pkg.io.base_binding import attach_base_model
from assets_pkg.io.base_model_location import resolve_base_model
from assets_pkg.io.base_weights import BaseModel, read_base_model
from assets_pkg.io.discovery import ADAPTER_FILE_SUFFIXES
from assets_pkg.io.headers import AdapterHeader
from resources.engines.base import MODAL_SCHEME


@dataclass(frozen=True)
class LocatedBaseModel:
    """A base model's headers, and the signatures of its weights files."""

    model: BaseModel
    signatures: SourceSignatures


def bind_headers(
    executor: ShardExecutor, results: Mapping[ListedCandidate, HeaderResult], selection: SelectionOptions
) -> tuple[dict[ListedCandidate, HeaderResult], SourceSignatures]:
    """Attach `selection.base_model`, or its absence, to each header. A header that does not fit becomes an error.

    Returns:
        The results, and the signatures of the base model's files if any update reads them.
    """
    layouts = {result.layout for result in results.values() if isinstance(result, AdapterHeader)}
    base = _locate_base_model(executor, selection.base_model, layouts) if selection.base_model and layouts else None
    bound_layouts: dict[AdapterLayout, AdapterLayout | str] = {}
    for layout in layouts:
        try:
            bound_layouts[layout] = attach_base_model(layout, base.model if base else None, selection.same_base_models)
        except InputError as error:
            bound_layouts[layout] = str(error)
    bound_results = dict(results)
    for item, result in results.items():
        if isinstance(result, AdapterHeader):
            outcome = bound_layouts[result.layout]
            if isinstance(outcome, str):
                bound_results[item] = f"{item.source.qualify_path(item.candidate.weights_files[0])}: {outcome}"
            else:
                bound_results[item] = replace(result, layout=outcome)
    return bound_results, base.signatures if base and _needs_base_weights(layouts) else {}


def _needs_base_weights(layouts: Iterable[AdapterLayout]) -> bool:
    return any(
        layout.whole_tensors
        or any(isinstance(module, DenseModule) and module.needs_base for module in layout.modules.values())
        for layout in layouts
    )


def _locate_base_model(
    executor: ShardExecutor, base_model: str, layouts: Iterable[AdapterLayout]
) -> LocatedBaseModel | None:
    """Return None on Modal if no layout needs the base, which may then be a local one for steps that run the model."""
    if executor.engine.name == "modal":
        return _locate_on_volume(executor, base_model) if _needs_base_weights(layouts) else None
    location = str(resolve_base_model(base_model, executor.engine.hub))
    # Listed first, so that a change while the headers are read is detected.
    listing = executor.engine.list_files(location, ADAPTER_FILE_SUFFIXES)
    model = read_base_model(location)
    files = {os.path.relpath(path, listing.root) for path in model.files}
    return LocatedBaseModel(
        model, {location: {file: item for file, item in listing.signatures.items() if file in files}}
    )


def _locate_on_volume(executor: ShardExecutor, base_model: str) -> LocatedBaseModel:
    if not base_model.startswith(MODAL_SCHEME):
        raise InputError(
            f"These adapters need the base model's weights, and Modal cannot read {base_model}. Upload it with "
            f"`modal volume put`, and pass --base-model {MODAL_SCHEME}VOLUME/PATH."
        )
    listing = executor.engine.list_files(base_model, ADAPTER_FILE_SUFFIXES)
    file_name = posixpath.basename(base_model)
    path = posixpath.join(listing.root, file_name) if list(listing.signatures) == [file_name] else listing.root
    if not any(file.endswith(".safetensors") for file in listing.signatures):
        executor.engine.requirements.add("torch")
    [model] = executor.engine.map(read_base_headers, [path])
    if isinstance(model, str):
        raise InputError(model)
    signatures = {file: listing.signatures[file] for file in map(posixpath.basename, model.files)}
    # The inodes and ctimes of a mount need not be the same in the next container.
    weights = {
        key: weight._replace(signature=compute_digest(signatures[posixpath.basename(weight.path)]))
        for key, weight in model.weights.items()
    }
    return LocatedBaseModel(replace(model, weights=weights), {base_model: signatures})
