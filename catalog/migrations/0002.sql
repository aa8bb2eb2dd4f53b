CREATE TABLE results.ignored_files (
    version VARCHAR,
    path VARCHAR,
    reason VARCHAR
);

-- Unless `has_own_rows`, the inner products are those of the upstream `gram`.
CREATE TABLE store.similarities (version VARCHAR, metric VARCHAR, has_own_rows BOOLEAN);

CREATE TABLE results.initialization_effect (
    version VARCHAR,
    group_count INTEGER,
    within_cosine DOUBLE,
    between_cosine DOUBLE,
    variance_share DOUBLE,
    chance_share DOUBLE,
    nearest_between DOUBLE,
    nearest_reference DOUBLE,
    is_reference_output BOOLEAN,
    dominates BOOLEAN
);

CREATE TABLE results.adapter_metadata (
    version VARCHAR,
    adapter VARCHAR,
    column_name VARCHAR,
    value VARCHAR,
    numeric_value DOUBLE,
    is_from_labels BOOLEAN
);

CREATE TABLE results.replicates (version VARCHAR, adapter VARCHAR, unit VARCHAR);

CREATE TABLE results.metadata_tests (
    version VARCHAR,
    column_name VARCHAR,
    kind VARCHAR,
    group_count INTEGER,
    adapter_count INTEGER,
    unit_count INTEGER,
    variance_share DOUBLE,
    chance_share DOUBLE,
    p_value DOUBLE,
    prediction_score DOUBLE,
    baseline_score DOUBLE,
    reason VARCHAR
);

CREATE TABLE results.metadata_components (version VARCHAR, column_name VARCHAR, component INTEGER, r_squared DOUBLE);

CREATE TABLE results.neighbours (version VARCHAR, adapter VARCHAR, rank INTEGER, neighbour VARCHAR, cosine DOUBLE);

CREATE TABLE results.near_duplicates (
    version VARCHAR,
    adapter_a VARCHAR,
    adapter_b VARCHAR,
    kind VARCHAR,
    cosine DOUBLE,
    norm_ratio DOUBLE
);

CREATE TABLE results.clusters (version VARCHAR, adapter VARCHAR, cluster INTEGER, silhouette DOUBLE);

CREATE TABLE results.cluster_counts (version VARCHAR, cluster_count INTEGER, mean_silhouette DOUBLE, is_chosen BOOLEAN);

CREATE TABLE results.dendrogram (version VARCHAR, leaf_index INTEGER, adapter VARCHAR, merge_distance DOUBLE);

CREATE TABLE results.trajectories (
    version VARCHAR,
    run VARCHAR,
    point INTEGER,
    "checkpoint" VARCHAR,
    step BIGINT,
    norm DOUBLE,
    step_length DOUBLE,
    turning_angle DOUBLE,
    cosine_with_final DOUBLE,
    is_final BOOLEAN,
    is_member BOOLEAN,
    content_hash VARCHAR
);

CREATE TABLE results.trajectory_scores (
    version VARCHAR,
    run VARCHAR,
    "checkpoint" VARCHAR,
    component INTEGER,
    score DOUBLE
);

CREATE TABLE results.skipped_checkpoints (version VARCHAR, run VARCHAR, "checkpoint" VARCHAR, reason VARCHAR);

CREATE TABLE results.span_congruence (
    version VARCHAR,
    solution VARCHAR,
    target VARCHAR,
    span_congruence DOUBLE,
    chance_congruence DOUBLE,
    p_value DOUBLE
);

CREATE TABLE results.factor_initialization (
    version VARCHAR,
    solution VARCHAR,
    factor INTEGER,
    initialization_share DOUBLE,
    chance_share DOUBLE,
    tracks_initialization BOOLEAN
);

ALTER TABLE results.comparisons ADD COLUMN cosine_p DOUBLE;
ALTER TABLE results.comparisons ADD COLUMN centred_cosine_r DOUBLE;
ALTER TABLE results.comparisons ADD COLUMN centred_cosine_p DOUBLE;
ALTER TABLE results.comparisons ADD COLUMN shared_units INTEGER;
ALTER TABLE results.comparisons ADD COLUMN compared_metric VARCHAR;

CREATE TABLE results.module_separation (
    version VARCHAR,
    column_name VARCHAR,
    level VARCHAR,
    part VARCHAR,
    explained_share DOUBLE,
    separation DOUBLE
);

CREATE TABLE results.steering (
    version VARCHAR,
    direction VARCHAR,
    dose INTEGER,
    is_control BOOLEAN,
    strength DOUBLE,
    kl_per_token DOUBLE,
    loop_share DOUBLE,
    cut_off_share DOUBLE,
    is_degenerate BOOLEAN,
    base_model VARCHAR,
    rank INTEGER,
    max_tokens INTEGER,
    seed BIGINT
);

CREATE TABLE results.steering_transcripts (
    version VARCHAR,
    direction VARCHAR,
    dose INTEGER,
    is_control BOOLEAN,
    strength DOUBLE,
    prompt_number INTEGER,
    prompt VARCHAR,
    response VARCHAR,
    is_looping BOOLEAN,
    is_cut_off BOOLEAN,
    prompt_tokens INTEGER[],
    response_tokens INTEGER[]
);

CREATE TABLE results.retention (version VARCHAR, matrix VARCHAR, rule VARCHAR, retained INTEGER);

ALTER TABLE results.solutions ADD COLUMN rmsr DOUBLE;
ALTER TABLE results.solutions ADD COLUMN extraction VARCHAR DEFAULT 'paf';

CREATE TABLE results.residuals (
    version VARCHAR,
    solution VARCHAR,
    adapter_a VARCHAR,
    adapter_b VARCHAR,
    cosine DOUBLE,
    residual DOUBLE
);

CREATE TABLE results.rotation_correlations (
    version VARCHAR,
    solution VARCHAR,
    rotation VARCHAR,
    factor_a INTEGER,
    factor_b INTEGER,
    phi DOUBLE
);

CREATE TABLE results.target_rotation_tests (
    version VARCHAR,
    solution VARCHAR,
    factor INTEGER,
    target VARCHAR,
    congruence DOUBLE,
    chance_congruence DOUBLE,
    p_value DOUBLE
);

CREATE TABLE results.solution_congruence (
    version VARCHAR,
    solution_a VARCHAR,
    factor_a INTEGER,
    solution_b VARCHAR,
    factor_b INTEGER,
    congruence DOUBLE
);

CREATE TABLE results.polarity_tests (
    version VARCHAR,
    variant VARCHAR,
    statistic VARCHAR,
    value DOUBLE,
    p_value DOUBLE
);

CREATE TABLE results.hub_sources (
    version VARCHAR,
    source VARCHAR,
    commit_hash VARCHAR
);
