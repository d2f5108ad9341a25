"""A checkpoint as a lazy mapping, and the machinery that streams it."""

from afinar.checkpoint.dtypes import Array, DType
from afinar.checkpoint.mapping import Checkpoint
from afinar.checkpoint.side_files import Json, SideFiles
from afinar.checkpoint.tensor import Encoding, Reader, Tensor

__all__ = ["Array", "Checkpoint", "DType", "Encoding", "Json", "Reader", "SideFiles", "Tensor"]
