"""One module for each kind of block in a decoder layer, with all that is known of it apart from its arithmetic.

A block lists its tensors with their shapes, their GGUF names and how tensor parallelism splits them. File readers,
sharding and the memory estimate work from those lists alone. To add a kind, write its module here and give each back
end its arithmetic.
"""

from specdec_core.models.layers.attention import Attention, Rope
from specdec_core.models.layers.base import Block, Recurrent
from specdec_core.models.layers.delta_net import DeltaNet
from specdec_core.models.layers.experts import Experts
from specdec_core.models.layers.layer import Layer
from specdec_core.models.layers.mlp import Activation, Mlp
from specdec_core.models.layers.short_conv import ShortConv

__all__ = ["Activation", "Attention", "Block", "DeltaNet", "Experts", "Layer", "Mlp", "Recurrent", "Rope", "ShortConv"]
