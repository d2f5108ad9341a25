"""Run in the peers' environment: mergekit on every YAML file in a folder, in one process."""

import sys
from pathlib import Path

import yaml
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge

folder = Path(sys.argv[1])
options = MergeOptions(
    quiet=True, write_model_card=False, random_seed=0, lora_merge_cache=str(folder / "cache")
)
for file in sorted(folder.glob("*.yaml")):
    print(file.name, file=sys.stderr)
    configuration = MergeConfiguration.model_validate(yaml.safe_load(file.read_text()))
    run_merge(configuration, str(file.with_suffix(".mergekit")), options)
