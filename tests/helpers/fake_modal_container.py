"""Run one Modal input in a process that can import only the uploaded files and the image's distributions.

Usage: fake_modal_container.py UPLOAD_DIRECTORY MODULE FUNCTION [DISTRIBUTION...]

The pickled arguments are read from stdin. The pickled result, or the exception with exit code 1, is written to stdout.
"""

import importlib
import pickle
import sys
from importlib.machinery import PathFinder
from importlib.metadata import packages_distributions


class ImageImportFinder:
    """Rejects the import of a top-level module that a real container would not have."""

    def __init__(self, upload_directory, distributions):
        self.upload_directory = upload_directory
        self.allowed_modules = set(sys.stdlib_module_names)
        for module_name, providers in packages_distributions().items():
            if providers[0].lower().replace("_", "-") in distributions:
                self.allowed_modules.add(module_name)

    def find_spec(self, name, path, target=None):
        if "." in name or name in self.allowed_modules or name.startswith("_sysconfig"):
            return None  # defers to the standard finders
        if spec := PathFinder.find_spec(name, [self.upload_directory]):
            return spec
        raise ModuleNotFoundError(f"{name} is not in the image")


def main():
    upload_directory, module_name, function_name, *distributions = sys.argv[1:]
    sys.meta_path.insert(0, ImageImportFinder(upload_directory, distributions))
    try:
        args, kwargs = pickle.load(sys.stdin.buffer)
        function = getattr(importlib.import_module(module_name), function_name)
        result = function(*args, **kwargs)
    except Exception as error:
        pickle.dump(error, sys.stdout.buffer)
        return 1
    pickle.dump(result, sys.stdout.buffer)
    return 0


if __name__ == "__main__":
    sys.exit(main())
