# For the home in LORA_ATLAS_HOME, or ./atlas. `lora-atlas ui` also keeps the run history there.
load_from:
  - python_module: assets_pkg.definitions
