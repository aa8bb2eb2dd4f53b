"""Select the failed checks and the ignored tensors that bear on an export or a projection."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.checks import CheckResult
from assets_pkg.analysis.metadata_directions import DIRECTION_KINDS
from assets_pkg.compute.adapter_index import AdapterIndex
from assets_pkg.io.adapter import Adapter
from assets_pkg.io.validation import check_headers, check_norms
from assets_pkg.report.build_summary import BuildSummary

ZOO_SUBJECT = "the zoo"
# No direction depends on the sketches or on the names of factors.
UNRELATED_CHECKS = ("sketches_agree", "names_found")
LABEL_CHECKS = ("all_matched",)
LABEL_GROUPS = ("axis", *DIRECTION_KINDS)
# The other checks compare adapters with each other, whereas each adapter is projected separately.
PER_ADAPTER_CHECKS = ("all_tensors_counted", "unambiguous_configs", "nonzero")


class FailedCheck(NamedTuple):
    """A check that did not pass.

    Attributes:
        subject: "the zoo", one of its factor solutions, or the location of projected adapters.
        name: The check's name, such as `all_tensors_counted`.
        message: What is wrong, and the remedy.
    """

    subject: str
    name: str
    message: str

    def format_line(self) -> str:
        """Return the check as a caveat."""
        return f"Check {self.name} failed for {self.subject}: {self.message}"


def select_failed_checks(summary: BuildSummary, directions: Collection[str]) -> list[FailedCheck]:
    """Return the failed checks of a build, without those of labels and solutions that `directions` do not use."""
    groups = {direction.partition("/")[0] for direction in directions}
    failed_checks = []
    for check in summary.failed_checks:
        if check.name in UNRELATED_CHECKS or (check.name in LABEL_CHECKS and groups.isdisjoint(LABEL_GROUPS)):
            continue
        solution = summary.find_solution(check.asset)
        if solution is None or solution.row.solution in groups:
            subject = solution.row.solution if solution else ZOO_SUBJECT
            failed_checks.append(FailedCheck(subject, check.name, check.message))
    return list(dict.fromkeys(failed_checks))


def check_adapters(location: str, index: AdapterIndex, norms: Array) -> list[FailedCheck]:
    """Return the failed checks that concern single adapters of `index`, whose updates have the norms `norms`."""
    checks = [*check_headers(index.adapters, index.headers), *check_norms(index.names, norms)]
    return _convert_checks(location, checks, PER_ADAPTER_CHECKS)


def check_projected_adapters(
    location: str, index: AdapterIndex, norms: Array, zoo_index: AdapterIndex
) -> list[FailedCheck]:
    """Like `check_adapters`, and also compare their saved base weights with those of the zoo."""
    failed_checks = check_adapters(location, index, norms)
    if any(header.frozen_tensor_hashes for header in index.headers):
        joint_checks = check_headers([*zoo_index.adapters, *index.adapters], [*zoo_index.headers, *index.headers])
        failed_checks += _convert_checks(location, joint_checks, ["same_base_weights"])
    return failed_checks


def _convert_checks(subject: str, checks: Sequence[CheckResult], names: Collection[str]) -> list[FailedCheck]:
    return [
        FailedCheck(subject, check.name, check.message) for check in checks if check.name in names and not check.passed
    ]


def collect_ignored_tensors(adapters: Sequence[Adapter]) -> dict[str, list[str]]:
    """Return the keys of the trained tensors that are not part of a LoRA update, for each adapter that has any."""
    return {
        adapter.name: sorted(adapter.layout.ignored_tensor_keys)
        for adapter in adapters
        if adapter.layout.ignored_tensor_keys
    }
