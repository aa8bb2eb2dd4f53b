"""Parse LoHa and LoKr modules, whose tensors have the same names and layouts in PEFT and in LyCORIS."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from assets_pkg.errors import InputError
from assets_pkg.io.adapter import DenseModule, Operand, TensorInfo, Term
from assets_pkg.io.formats.pairs import EXCLUDE_REMEDY, validate_factor, validate_module_count
from assets_pkg.io.tensors import transpose_tensor

TENSOR_PATTERN = re.compile(r"(?P<module>.+)\.(?P<role>(hada|lokr)_(w[12](_[ab])?|t[12]))(\.[^.]+)?")
METHOD_NAMES = {"hada": "LoHa", "lokr": "LoKr"}

# One module's tensors, by the last component of their keys.
TensorsByRole = dict[str, TensorInfo]


def group_tensors(tensors: Iterable[TensorInfo]) -> tuple[dict[str, TensorsByRole], list[TensorInfo]]:
    """Return the LoHa and LoKr tensors by module name, and all other tensors."""
    groups: dict[str, TensorsByRole] = defaultdict(dict)
    other_tensors = []
    for tensor in tensors:
        match = ("hada_" in tensor.key or "lokr_" in tensor.key) and TENSOR_PATTERN.fullmatch(tensor.key)
        if not match:
            other_tensors.append(tensor)
        elif (existing := groups[match["module"]].setdefault(match["role"], tensor)) != tensor:
            raise InputError(f"tensors {existing.key} and {tensor.key} have the same role. Save one adapter per file.")
    validate_module_count(len(groups))
    return dict(groups), other_tensors


def create_module(
    name: str, tensors: TensorsByRole, get_scale: Callable[[int], float], *, is_w1_random: bool = True
) -> DenseModule:
    """Return the module of one group of `group_tensors`.

    Args:
        name: The module's name, for messages.
        tensors: Its tensors.
        get_scale: Returns the scale for the stored rank, which is 0 if both sides of a LoKr are stored whole.
        is_w1_random: Whether LoKr initializes w1 at random and w2 to zero, as LyCORIS does, and not the reverse.
    """
    for tensor in tensors.values():
        validate_factor(tensor)
    prefix = min(tensors).partition("_")[0]
    unused_tensors = dict(tensors)
    first, second = (_pop_operand(unused_tensors, prefix, side) for side in "12")
    is_loha = prefix == "hada"
    if not first or not second or unused_tensors or (is_loha and first.shape != second.shape):
        shapes = ", ".join(f"{role}={tensor.shape}" for role, tensor in sorted(tensors.items()))
        raise InputError(
            f"the tensors of module {name!r} do not form a {METHOD_NAMES[prefix]} update ({shapes}). {EXCLUDE_REMEDY}"
        )
    rank = next((operand.left.shape[1] for operand in (second, first) if operand.right), 0)
    scale = get_scale(rank)
    if is_loha:
        d_out, d_in = first.shape
    else:
        d_out, d_in = first.shape[0] * second.shape[0], first.shape[1] * second.shape[1]
    # A factorization without a core flattens the kernel into d_in, so its size is unknown.
    kernel_size = (second.core or second.right or second.left).shape[2:]
    random_operand = first if is_loha or is_w1_random else second
    return DenseModule(
        (d_out, d_in // math.prod(kernel_size), *kernel_size),
        (Term("hadamard" if is_loha else "kronecker", (first, second), scale),),
        METHOD_NAMES[prefix],
        configured_rank=rank,
        scale=scale,
        initialization=random_operand.right or random_operand.left,
    )


def _pop_operand(tensors: TensorsByRole, prefix: str, side: str) -> Operand | None:
    """Remove the tensors of one side from `tensors`. Return None if one is missing or their shapes disagree."""
    if whole := tensors.pop(f"{prefix}_w{side}", None):
        return Operand(whole)
    left = tensors.pop(f"{prefix}_w{side}_a", None)
    right = tensors.pop(f"{prefix}_w{side}_b", None)
    core = tensors.pop(f"{prefix}_t{side}", None)
    if not left or not right or len(left.shape) != 2:
        return None
    if not core:
        return Operand(left, right) if left.shape[1] == right.shape[0] else None
    is_valid = len(right.shape) == 2 and core.shape[:2] == (left.shape[0], right.shape[0])
    return Operand(transpose_tensor(left), right, core) if is_valid else None
