"""Four float32 LAPACK routines that release the GIL.

NumPy would compute in float64 and SciPy's wrappers hold the GIL; either doubles the time of a parallel analysis. SciPy
exports the routines' addresses, and ctypes releases the GIL during a call.

Each function of a dense matrix works in place on the upper triangle in C order, which is Fortran's lower triangle.
Importing this module loads SciPy's own BLAS. Import it before `map_in_threads`, which limits only loaded libraries.
"""

import ctypes
from collections.abc import Callable

import numpy as np
from scipy import LowLevelCallable
from scipy.linalg import cython_lapack

from assets_pkg._utils.arrays import Array

_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _convert_to_pointer(argument: bytes | int | Array) -> object:
    if isinstance(argument, np.ndarray):
        assert argument.dtype == np.float32 and argument.flags.c_contiguous
        return ctypes.c_void_p(argument.ctypes.data)
    return ctypes.byref(ctypes.c_int(argument)) if isinstance(argument, int) else argument


def _load_routine(name: str) -> Callable[..., None]:
    """Return a function that takes every argument of a LAPACK routine except the last, INFO."""
    exported_routine = LowLevelCallable.from_cython(cython_lapack, name)
    address = _get_capsule_pointer(exported_routine.function, exported_routine.signature.encode())
    routine = ctypes.CFUNCTYPE(None)(address)

    def call_routine(*arguments: bytes | int | Array) -> None:
        info = ctypes.c_int()
        routine(*map(_convert_to_pointer, arguments), ctypes.byref(info))
        if info.value:
            raise np.linalg.LinAlgError(f"LAPACK routine {name} returned info={info.value}, expected 0.")

    return call_routine


_ssyev = _load_routine("ssyev")
_ssterf = _load_routine("ssterf")
_spotrf = _load_routine("spotrf")
_strtri = _load_routine("strtri")


def compute_eigenvalues(matrix: Array) -> Array:
    """Return the eigenvalues of a symmetric matrix in descending order, and overwrite the matrix."""
    n = len(matrix)
    eigenvalues = np.empty(n, np.float32)
    # The size of the workspace sets the block size, and small blocks are fastest for small matrices.
    workspace = np.empty(n * (10 if n < 300 else 34), np.float32)
    _ssyev(b"N", b"L", n, matrix, n, eigenvalues, workspace, len(workspace))
    return eigenvalues[::-1]


def compute_tridiagonal_eigenvalues(diagonal: Array, off_diagonal: Array) -> Array:
    """Return the descending eigenvalues of the symmetric matrix with these diagonals, of shapes (n,) and (n − 1,)."""
    eigenvalues = diagonal.astype(np.float32)
    _ssterf(len(eigenvalues), eigenvalues, off_diagonal.astype(np.float32))
    return eigenvalues[::-1]


def factorize_cholesky(matrix: Array) -> None:
    """Overwrite the upper triangle with U, where UᵀU = `matrix`. The lower triangle is unchanged."""
    _spotrf(b"L", len(matrix), matrix, len(matrix))


def invert_upper_triangle(matrix: Array) -> None:
    """Overwrite an upper triangular matrix with its inverse."""
    _strtri(b"L", b"N", len(matrix), matrix, len(matrix))
