"""A user's process, run by test_python_api.py in a directory that has `adapters/` and `labels.csv`.

It asserts that lora-atlas imports only what each call needs, and leaves the process state as it was.
"""

import gc
import logging
import os
import signal
import sys
import warnings

import numpy as np
import scipy.linalg
import scipy.optimize  # noqa: F401  (adds warnings filters on import)
import threadpoolctl


def get_process_state():
    loggers = [logging.getLogger(name) for name in (None, "lora_atlas")]
    state = {
        "blas_threads": {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signal_handlers": {
            number: signal.getsignal(number)
            for number in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGTERM)
        },
        "loggers": [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        "warnings": (list(warnings.filters), warnings.showwarning),
        "numpy_errors": np.geterr(),
        "working_directory": os.getcwd(),
        "environment": dict(os.environ),
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
    }
    if matplotlib := sys.modules.get("matplotlib"):
        state["rc_params"] = dict(dict.items(matplotlib.rcParams))  # reading "backend" normally would resolve it
    return state


def assert_state_unchanged(expected_state):
    actual_state = get_process_state()
    for name, expected in expected_state.items():
        assert actual_state[name] == expected, f"{name} is {actual_state[name]}; expected {expected}"


def call_array_functions():
    import lora_atlas

    lora_atlas.write_gram(lora_atlas.compute_gram("adapters"), "gram.npz")
    gram = lora_atlas.read_gram("gram.npz")
    lora_atlas.fit_pca(gram)
    cosines = lora_atlas.compute_cosines(gram, centred=True)
    lora_atlas.run_parallel_analysis(cosines)
    lora_atlas.fit_factor_model(cosines, labels=lora_atlas.read_labels("labels.csv"))


def call_home_methods():
    import lora_atlas

    home = lora_atlas.open_home("atlas")
    home.run_build("adapters", labels="labels.csv", draws=20, resamples=20)
    home.run_query("FROM loadings")
    home.export_direction("pc1", output_directory="pc1", rank=2)
    home.project_adapters("pc1")
    home.run_prune(home.plan_prune())
    lora_atlas.build_definitions("atlas")


def main():
    # Values other than the defaults, so that resetting one to its default also counts as a change.
    threadpoolctl.threadpool_limits(3)
    gc.set_threshold(12_345)
    np.seterr(under="ignore", over="raise")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    state = get_process_state()
    call_array_functions()
    assert_state_unchanged(state)
    assert not {"dagster", "pandas", "matplotlib", "modal"} & sys.modules.keys()

    # These libraries add warnings filters of their own on import.
    import dagster  # noqa: F401
    import matplotlib
    import pandas  # noqa: F401

    matplotlib.rcParams["font.size"] = 17
    state = get_process_state()
    call_home_methods()
    assert_state_unchanged(state)


if __name__ == "__main__":
    main()
