"""Execute the job `build` in this process, in the home's Dagster instance."""

import logging

import dagster as dg

from assets_pkg.assets.execution.failures import get_error_info, restore_error
from assets_pkg.assets.execution.instance import open_instance
from assets_pkg.assets.execution.run_history import CANCELLED_STATUSES, INTERRUPT_ERRORS, JOB_NAME, STARTED_BY_TAG
from assets_pkg.home import Home

# The run's events go to its log in the UI, and not to the console.
RUN_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}

logger = logging.getLogger("lora_atlas")


def execute_build(home: Home, definitions: dg.Definitions) -> str:
    """Materialize every asset, and return the run's id. If a step failed, raise its error once the others finish."""
    job = definitions.resolve_job_def(JOB_NAME)
    with open_instance(home) as instance:
        tags = {STARTED_BY_TAG: "command"}
        result = job.execute_in_process(RUN_CONFIG, instance=instance, tags=tags, raise_on_error=False)
    if result.success:
        return result.run_id
    failure_events = [event for event in result.all_events if get_error_info(event)]
    error_names = {error.cls_name for error in map(get_error_info, failure_events) if error}
    if result.dagster_run.status in CANCELLED_STATUSES or error_names & set(INTERRUPT_ERRORS):
        logger.info("Stopped. The next build reuses what this one finished.")
        raise KeyboardInterrupt
    raise restore_error(failure_events[0] if failure_events else result.get_run_failure_event())
