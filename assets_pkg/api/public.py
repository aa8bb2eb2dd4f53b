"""Every name in `lora_atlas`."""

from assets_pkg import __version__
from assets_pkg.analysis.clusters import Clustering
from assets_pkg.analysis.cosines import CosineMatrix
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.metadata_tests import MetadataTests
from assets_pkg.analysis.near_duplicates import NearDuplicates
from assets_pkg.analysis.neighbours import Neighbours
from assets_pkg.analysis.parallel_analysis import ParallelAnalysisResult
from assets_pkg.analysis.pca import PcaResult
from assets_pkg.analysis.retention import RetentionCounts
from assets_pkg.analysis.solution import FactorSolution
from assets_pkg.analysis.trajectories import Trajectories
from assets_pkg.api.analysis import (
    compute_cosines,
    count_retained_factors,
    fit_factor_model,
    fit_pca,
    read_labels,
    run_parallel_analysis,
)
from assets_pkg.api.gram import compute_gram, read_gram, write_gram
from assets_pkg.api.home import AtlasHome, build_definitions, open_home
from assets_pkg.api.merge import merge_adapters
from assets_pkg.api.metadata import analyse_metadata
from assets_pkg.api.neighbours import find_clusters, find_near_duplicates, find_neighbours
from assets_pkg.api.trajectories import compute_trajectories
from assets_pkg.errors import ConvergenceWarning, InputError, NotApplicableError
from assets_pkg.io.labels import LabelFile
from catalog import CatalogError, QueryError
from resources import EngineError

__all__ = [
    "AtlasHome",
    "CatalogError",
    "Clustering",
    "ConvergenceWarning",
    "CosineMatrix",
    "EngineError",
    "FactorSolution",
    "Gram",
    "InputError",
    "LabelFile",
    "MetadataTests",
    "NearDuplicates",
    "Neighbours",
    "NotApplicableError",
    "ParallelAnalysisResult",
    "PcaResult",
    "QueryError",
    "RetentionCounts",
    "Trajectories",
    "__version__",
    "analyse_metadata",
    "build_definitions",
    "compute_cosines",
    "compute_gram",
    "compute_trajectories",
    "count_retained_factors",
    "find_clusters",
    "find_near_duplicates",
    "find_neighbours",
    "fit_factor_model",
    "fit_pca",
    "merge_adapters",
    "open_home",
    "read_gram",
    "read_labels",
    "run_parallel_analysis",
    "write_gram",
]
