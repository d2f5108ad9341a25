"""`afinar quantize`."""

from afinar.api.quantize import QuantizeOptions, quantize
from afinar.cli.saving import saving_command

COMMAND = saving_command(QuantizeOptions, quantize)
