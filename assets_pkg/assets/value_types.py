"""The Python values of the assets, which downstream assets and `load_asset_value` receive."""

from dataclasses import dataclass, field
from typing import Any

from assets_pkg.analysis.centring import CentredGram
from assets_pkg.analysis.cosines import CosineMatrix
from assets_pkg.analysis.directions import Directions
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.metadata import AdapterMetadata
from assets_pkg.analysis.parallel_analysis import ParallelAnalysisResult
from assets_pkg.analysis.pca import PcaResult
from assets_pkg.analysis.solution import FactorSolution
from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.compute.module_grams import ModuleGrams
from assets_pkg.compute.sketches import Sketches
from assets_pkg.home import Home
from assets_pkg.io.labels import MatchedLabels
from catalog.artifacts import ArtifactStore


@dataclass(frozen=True)
class AdapterSet:
    """The value of the asset `adapters`. It holds no path, so it stays valid when the files are moved.

    Attributes:
        names: The adapters' names.
        content_hashes: The hash of each adapter's factors and scales; empty if the source is a Gram file.
        selection: The fields of `SelectionOptions` that chose these adapters.
        file_gram: The matrix as saved, not yet validated, if the source is a Gram file.
        initialization_groups: Each adapter's initialization of lora_A, numbered from 1, or 0 if it is unknown.
        ranks: The largest rank of each adapter's modules.
        scales: The median scale of each adapter's modules. Like the two above, it is empty for a Gram file.
        hub_commits: The commit of each source on the Hub, by location.
    """

    names: tuple[str, ...]
    content_hashes: tuple[str, ...]
    selection: dict[str, Any]
    file_gram: Gram | None = None
    initialization_groups: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    scales: tuple[float, ...] = ()
    hub_commits: dict[str, str] = field(default_factory=dict)


VALUE_TYPES = (
    AdapterMetadata,
    AdapterSet,
    CentredGram,
    CosineMatrix,
    Directions,
    FactorSolution,
    Gram,
    InputRoots,
    MatchedLabels,
    ModuleGrams,
    ParallelAnalysisResult,
    PcaResult,
    Sketches,
)


def open_artifact_store(home: Home) -> ArtifactStore:
    """Return the home's artifact store, which can load each of VALUE_TYPES."""
    return ArtifactStore(home.artifact_directory, VALUE_TYPES)
