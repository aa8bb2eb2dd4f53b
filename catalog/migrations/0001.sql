-- A released migration never changes: a format change is the next numbered file.
-- comments.toml describes the views and their columns.

CREATE SCHEMA store;    -- build and version records, and tables whose views are written by hand
CREATE SCHEMA results;  -- each table gets a generated view in `history` and in `main`
CREATE SCHEMA history;

CREATE TABLE store.format (format_version INTEGER, views_hash VARCHAR);
INSERT INTO store.format VALUES (0, '');

CREATE TABLE store.builds (
    build_id INTEGER PRIMARY KEY,
    status VARCHAR,
    started_at TIMESTAMP,
    finished_at TIMESTAMP,
    dagster_run_id VARCHAR,
    started_by VARCHAR,
    engine VARCHAR,
    release VARCHAR,
    settings VARCHAR,
    error VARCHAR
);

CREATE TABLE store.results (
    version VARCHAR PRIMARY KEY,
    asset VARCHAR,
    code_version VARCHAR,
    settings VARCHAR,
    absent VARCHAR
);

CREATE TABLE store.build_results (
    build_id INTEGER,
    asset VARCHAR,
    version VARCHAR,
    reused BOOLEAN,
    seconds DOUBLE
);

CREATE TABLE store.inputs (
    version VARCHAR,
    upstream_asset VARCHAR,
    upstream_version VARCHAR
);

CREATE TABLE store.metrics (
    version VARCHAR,
    name VARCHAR,
    value DOUBLE
);

-- Metrics of the work done by a build, which a reusable result cannot hold.
CREATE TABLE store.build_metrics (build_id INTEGER, asset VARCHAR, name VARCHAR, value DOUBLE);

CREATE TABLE store.checks (
    version VARCHAR,
    name VARCHAR,
    passed BOOLEAN,
    blocking BOOLEAN,
    message VARCHAR
);

-- The Gram is symmetric, so only one triangle is stored.
CREATE TABLE store.gram_pairs (
    version VARCHAR,
    adapter_a VARCHAR,
    adapter_b VARCHAR,
    inner_product DOUBLE
);

-- A centred inner product is the uncentred one minus the `centring` of both adapters. An adapter's `centring` is its
-- inner product with the mean, minus half of the mean's squared norm.
CREATE TABLE store.gram_rows (version VARCHAR, adapter VARCHAR, squared_norm DOUBLE, centring DOUBLE);

CREATE TABLE results.adapters (
    version VARCHAR,
    adapter VARCHAR,
    content_hash VARCHAR,
    norm DOUBLE,
    format VARCHAR,
    base_model VARCHAR,
    modules INTEGER,
    start_group INTEGER,
    left_out VARCHAR
);

CREATE TABLE results.adapter_files (
    version VARCHAR,
    adapter VARCHAR,
    path VARCHAR,
    bytes BIGINT
);

CREATE TABLE results.labels (
    version VARCHAR,
    adapter VARCHAR,
    target VARCHAR,
    keying INTEGER
);

CREATE TABLE results.mean_adapter (
    version VARCHAR,
    adapter VARCHAR,
    cosine DOUBLE
);

CREATE TABLE results.module_variance (
    version VARCHAR,
    module VARCHAR,
    layer VARCHAR,
    kind VARCHAR,
    variance_share DOUBLE
);

CREATE TABLE results.pca_components (
    version VARCHAR,
    component INTEGER,
    eigenvalue DOUBLE,
    variance_share DOUBLE
);

CREATE TABLE results.pca_scores (
    version VARCHAR,
    adapter VARCHAR,
    component INTEGER,
    score DOUBLE
);

CREATE TABLE results.sketch_pca_components (version VARCHAR, component INTEGER, eigenvalue DOUBLE, variance_share DOUBLE);

CREATE TABLE results.sketch_pca_scores (version VARCHAR, adapter VARCHAR, component INTEGER, score DOUBLE);

CREATE TABLE results.eigenvalues (
    version VARCHAR,
    matrix VARCHAR,
    reduction VARCHAR,
    rank INTEGER,
    eigenvalue DOUBLE
);

CREATE TABLE results.parallel_analysis (
    version VARCHAR,
    matrix VARCHAR,
    reduction VARCHAR,
    n_obs INTEGER,
    is_reference BOOLEAN,
    retained INTEGER,
    margin DOUBLE,
    decided BOOLEAN,
    draws INTEGER,
    absent VARCHAR
);

CREATE TABLE results.parallel_thresholds (
    version VARCHAR,
    matrix VARCHAR,
    reduction VARCHAR,
    n_obs INTEGER,
    rank INTEGER,
    threshold DOUBLE
);

CREATE TABLE results.solutions (
    version VARCHAR,
    solution VARCHAR,
    asset VARCHAR,
    matrix VARCHAR,
    k INTEGER,
    iterations INTEGER,
    converged BOOLEAN,
    heywood_count INTEGER,
    mean_communality DOUBLE,
    ridge BOOLEAN,
    kaiser BOOLEAN,
    starts_agreeing INTEGER
);

CREATE TABLE results.loadings (
    version VARCHAR,
    solution VARCHAR,
    rotation VARCHAR,
    adapter VARCHAR,
    factor INTEGER,
    loading DOUBLE,
    structure DOUBLE
);

CREATE TABLE results.communalities (
    version VARCHAR,
    solution VARCHAR,
    adapter VARCHAR,
    communality DOUBLE,
    heywood BOOLEAN
);

CREATE TABLE results.factor_correlations (
    version VARCHAR,
    solution VARCHAR,
    factor_a INTEGER,
    factor_b INTEGER,
    phi DOUBLE
);

CREATE TABLE results.congruence (
    version VARCHAR,
    solution VARCHAR,
    rotation VARCHAR,
    factor INTEGER,
    target VARCHAR,
    congruence DOUBLE
);

CREATE TABLE results.factor_names (
    version VARCHAR,
    solution VARCHAR,
    factor INTEGER,
    factor_name VARCHAR,
    congruence DOUBLE
);

CREATE TABLE results.name_anchors (
    version VARCHAR,
    named_as VARCHAR,
    factor_name VARCHAR,
    adapter VARCHAR,
    loading DOUBLE
);

CREATE TABLE results.directions (
    version VARCHAR,
    direction VARCHAR,
    adapter VARCHAR,
    coefficient DOUBLE,
    score DOUBLE
);

CREATE TABLE results.direction_cosines (
    version VARCHAR,
    direction_a VARCHAR,
    direction_b VARCHAR,
    cosine DOUBLE
);

CREATE TABLE results.loading_intervals (
    version VARCHAR,
    solution VARCHAR,
    adapter VARCHAR,
    factor INTEGER,
    low DOUBLE,
    high DOUBLE
);

CREATE TABLE results.variance_share_intervals (version VARCHAR, component INTEGER, low DOUBLE, high DOUBLE);

CREATE TABLE results.phi_intervals (
    version VARCHAR, solution VARCHAR, factor_a INTEGER, factor_b INTEGER, low DOUBLE, high DOUBLE
);

CREATE TABLE results.congruence_intervals (
    version VARCHAR, solution VARCHAR, factor INTEGER, target VARCHAR, low DOUBLE, high DOUBLE
);

CREATE TABLE results.factor_stability (
    version VARCHAR,
    solution VARCHAR,
    factor INTEGER,
    stability DOUBLE,
    worst DOUBLE
);

CREATE TABLE results.effective_n (
    version VARCHAR,
    effective_n DOUBLE,
    n_obs INTEGER,
    retained INTEGER
);

CREATE TABLE results.congruence_tests (
    version VARCHAR,
    solution VARCHAR,
    target VARCHAR,
    congruence DOUBLE,
    p_value DOUBLE
);

CREATE TABLE results.alignment_tests (
    version VARCHAR,
    matrix VARCHAR,
    within_factors DOUBLE,
    between_factors DOUBLE,
    p_value DOUBLE
);

CREATE TABLE results.influence (
    version VARCHAR,
    solution VARCHAR,
    factor INTEGER,
    adapter VARCHAR,
    influence DOUBLE
);

CREATE TABLE results.comparisons (
    version VARCHAR,
    other VARCHAR,
    other_build_id INTEGER,
    shared INTEGER,
    cosine_r DOUBLE,
    same_start BOOLEAN,
    summary VARCHAR
);

CREATE TABLE results.comparison_scree (version VARCHAR, other VARCHAR, component INTEGER, variance_share DOUBLE);

CREATE TABLE results.comparison_factors (
    version VARCHAR,
    other VARCHAR,
    solution VARCHAR,
    factor INTEGER,
    other_solution VARCHAR,
    other_factor INTEGER,
    congruence DOUBLE
);

CREATE TABLE results.comparison_twins (
    version VARCHAR,
    other VARCHAR,
    adapter VARCHAR,
    cosine DOUBLE,
    nearest VARCHAR,
    twin_is_nearest BOOLEAN
);

CREATE TABLE results.comparison_gram (
    version VARCHAR, other VARCHAR, adapter_a VARCHAR, adapter_b VARCHAR, inner_product DOUBLE, cosine DOUBLE
);
