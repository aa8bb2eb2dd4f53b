"""The Dagster definitions: one module per asset group, and `automation` for the sensor and the schedule.

Each asset hands its inputs and options to a plain `build_*_result` function, through `materialize_asset`.
"""
