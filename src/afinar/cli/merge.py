"""`afinar merge`."""

from afinar.api.merge import MergeOptions, merge
from afinar.cli.saving import saving_command

COMMAND = saving_command(MergeOptions, merge)
