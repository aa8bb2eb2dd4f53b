"""The names of the optional methods of factor analysis, which the settings validate without importing them."""

from typing import Literal

Extraction = Literal["paf", "ml"]
EXTRA_ROTATIONS = ("geomin", "promax", "target")
