-- Views hold no data, so this file can change without a migration. comments/ describes the views and columns.
-- For each view in `history`, schema.py creates one in `main` that is filtered to the current build.

-- A build with a result for `catalog` has published every analysis, even if it later failed or was cancelled.
CREATE OR REPLACE VIEW store.current_build AS
SELECT build_id
FROM (
    SELECT
        build_id,
        status,
        status = 'success' OR build_id IN (SELECT build_id FROM store.build_results WHERE asset = 'catalog') AS is_complete
    FROM store.builds
)
WHERE is_complete OR status = 'partial'
ORDER BY is_complete DESC, build_id DESC
LIMIT 1;

CREATE OR REPLACE VIEW main.builds AS
SELECT
    *,
    build_id IS NOT DISTINCT FROM (FROM store.current_build) AS is_current
FROM store.builds;

CREATE OR REPLACE VIEW history.assets AS
SELECT build_id, b.asset, version, code_version, settings, reused, seconds, absent
FROM store.build_results b JOIN store.results USING (version);

CREATE OR REPLACE VIEW history.metrics AS
SELECT build_id, asset, name, value FROM store.build_results JOIN store.metrics USING (version)
UNION ALL SELECT build_id, asset, name, value FROM store.build_metrics
UNION ALL SELECT build_id, asset, 'seconds', seconds FROM store.build_results;

CREATE OR REPLACE VIEW history.checks AS
SELECT build_id, asset, name, passed, blocking, message FROM store.build_results JOIN store.checks USING (version);

CREATE OR REPLACE VIEW history.lineage AS
SELECT build_id, asset, version, upstream_asset, upstream_version
FROM store.build_results JOIN store.inputs USING (version);

CREATE OR REPLACE VIEW history.ancestry AS
WITH RECURSIVE ancestors(version, upstream_version) AS (
    SELECT version, version FROM store.results
    UNION
    SELECT r.version, i.upstream_version FROM ancestors r JOIN store.inputs i ON i.version = r.upstream_version
)
SELECT build_id, b.asset, b.version, u.asset AS upstream_asset, upstream_version, u.code_version, u.settings
FROM store.build_results b JOIN ancestors USING (version) JOIN store.results u ON u.version = upstream_version;

CREATE OR REPLACE VIEW store.gram_cells AS
WITH pairs AS NOT MATERIALIZED (
    SELECT version, adapter_a, adapter_b, inner_product FROM store.gram_pairs
    UNION ALL
    SELECT version, adapter_b, adapter_a, inner_product FROM store.gram_pairs WHERE adapter_a <> adapter_b
),
norms AS NOT MATERIALIZED (
    SELECT
        *,
        CASE WHEN squared_norm > 0 THEN sqrt(squared_norm) END AS norm,
        CASE WHEN squared_norm - 2 * centring > 1e-9 * squared_norm THEN sqrt(squared_norm - 2 * centring) END
            AS centred_norm
    FROM store.gram_rows
)
SELECT
    p.version,
    adapter_a,
    adapter_b,
    inner_product,
    inner_product / (a.norm * b.norm) AS cosine,
    inner_product - a.centring - b.centring AS centred_inner_product,
    centred_inner_product / (a.centred_norm * b.centred_norm) AS centred_cosine
FROM pairs p
JOIN norms a ON a.version = p.version AND a.adapter = adapter_a
JOIN norms b ON b.version = p.version AND b.adapter = adapter_b;

CREATE OR REPLACE VIEW history.gram AS
SELECT build_id, c.* EXCLUDE (version)
FROM store.build_results JOIN store.gram_cells c USING (version)
WHERE asset = 'gram';

CREATE OR REPLACE VIEW history.similarity AS
SELECT build_id, adapter_a, adapter_b, metric, cosine
FROM store.build_results
JOIN store.similarities s USING (version)
JOIN store.inputs i ON i.version = s.version AND upstream_asset = 'gram'
JOIN store.gram_cells c ON c.version = CASE WHEN has_own_rows THEN s.version ELSE upstream_version END;

CREATE OR REPLACE VIEW main.freshness AS
WITH latest AS (
    SELECT asset AS upstream_asset, arg_max(version, build_id) AS latest_version, max(build_id) AS latest_build_id
    FROM store.build_results GROUP BY asset
)
SELECT
    asset,
    version,
    bool_or(latest_version <> upstream_version) AS stale,
    max(latest_build_id) FILTER (latest_version <> upstream_version) AS superseded_in
FROM history.ancestry JOIN latest USING (upstream_asset)
WHERE build_id = (FROM store.current_build)
GROUP BY asset, version;

CREATE OR REPLACE VIEW main.trends AS
SELECT
    build_id,
    status,
    started_at,
    max(value) FILTER (asset = 'adapters' AND name = 'adapters')::INTEGER AS adapters,
    max(value) FILTER (name = 'pairs_computed')::BIGINT AS pairs_computed,
    max(value) FILTER (asset = 'cosines' AND name = 'condition_number') AS condition_number,
    max(value) FILTER (asset = 'parallel_centred' AND name = 'retained_k')::INTEGER AS retained_k,
    max(value) FILTER (name = 'heywood_count')::INTEGER AS most_heywood_cases
FROM store.builds LEFT JOIN history.metrics USING (build_id)
GROUP BY ALL;

CREATE OR REPLACE VIEW history.provenance AS
WITH ancestor_settings AS (
    SELECT
        build_id,
        asset,
        '{' || string_agg('"' || upstream_asset || '": ' || settings, ', ' ORDER BY upstream_asset) || '}' AS settings
    FROM history.ancestry WHERE settings <> '{}' GROUP BY ALL
)
SELECT build_id, solution, adapter, content_hash, path, bytes, settings
FROM history.solutions
JOIN ancestor_settings USING (build_id, asset)
JOIN history.adapters USING (build_id)
LEFT JOIN history.adapter_files USING (build_id, adapter);

CREATE OR REPLACE VIEW history.downstream AS
SELECT build_id, adapter, content_hash, asset, version
FROM history.adapters JOIN history.ancestry USING (build_id)
WHERE upstream_asset = 'adapters' AND asset <> 'adapters';

CREATE OR REPLACE VIEW history.trajectories AS
SELECT build_id, t.* EXCLUDE (version)
FROM store.build_results JOIN results.trajectories t USING (version)
ORDER BY build_id, run, point;

-- A factor of one adapter is stable across layers, so stability alone would overstate its support.
CREATE OR REPLACE VIEW history.factor_stability AS
SELECT build_id, s.* EXCLUDE (version), largest_influence, influential_adapter
FROM store.build_results
JOIN results.factor_stability s USING (version)
LEFT JOIN (
    SELECT build_id, solution, factor, max(influence) AS largest_influence, arg_max(adapter, influence) AS influential_adapter
    FROM history.influence GROUP BY ALL
) USING (build_id, solution, factor);
