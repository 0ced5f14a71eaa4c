"""A mixture of experts: a router picks a few MLPs for each token."""

from dataclasses import dataclass, field, replace
from typing import Self

from specdec_core.models.layers.base import Block, Tensors, TensorSpec, vector
from specdec_core.models.layers.mlp import Mlp
from specdec_core.models.sharding import Shard


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    """Each token takes the experts with the highest softmax(`router`(x)). Their tensors are under `experts.E.`.

    With `has_own_norms`, as in Gemma 4, there is no `shared_router`. For the residual stream r and x = mlp_norm(r):

        weights = softmax(router(`router_norm`(r) / sqrt(hidden_size))), and after renormalising times `expert_scales`
        result = `shared_post_norm`(shared(x)) + `experts_post_norm`(experts(`experts_norm`(r)))
    """

    expert: Mlp
    num_experts: int
    num_routed: int
    renormalises: bool = True  # the weights of the routed experts are scaled to sum to 1
    shared: Mlp | None = None  # under `shared.`; every token takes it, times sigmoid(`shared_router`(x))
    has_own_norms: bool = False
    shard: Shard = field(default_factory=Shard)

    @property
    def local_experts(self) -> range:
        """Those that this rank holds. An expert is never split."""
        return range(self.shard.rank, self.num_experts, self.shard.size)

    @property
    def inner_sizes(self) -> tuple[int, ...]:
        return tuple(mlp.size for mlp in (self.expert, self.shared) if mlp)

    def tensors(self, hidden_size: int) -> Tensors:
        tensors = {"router": TensorSpec((self.num_experts, hidden_size), "ffn_gate_inp.weight")}
        for name, tensor in self.expert.tensors(hidden_size, "_exps").items():
            fused = "" if name == "down" else "ffn_gate_up_exps.weight"
            tensors[f"experts.{name}"] = replace(tensor, splits=(), gguf_fused=fused, num_experts=self.num_experts)
        if self.shared:
            shared = self.shared.tensors(hidden_size, "" if self.has_own_norms else "_shexp")
            tensors |= {f"shared.{name}": tensor for name, tensor in shared.items()}
        if self.has_own_norms:
            tensors |= {
                "router_norm": TensorSpec((hidden_size,), "ffn_gate_inp.scale"),
                "experts_norm": TensorSpec((hidden_size,), "pre_ffw_norm_2.weight"),
                "experts_post_norm": TensorSpec((hidden_size,), "post_ffw_norm_2.weight"),
                "shared_post_norm": TensorSpec((hidden_size,), "post_ffw_norm_1.weight"),
                "expert_scales": vector(self.num_experts, "ffn_down_exps.scale"),
            }
        elif self.shared:
            tensors["shared_router"] = TensorSpec((1, hidden_size), "ffn_gate_inp_shexp.weight")
        return tensors

    def sharded(self, shard: Shard) -> Self:
        return replace(self, shard=shard, shared=self.shared and self.shared.sharded(shard))
