"""torchtitan's update, made by one of stepwell's optimizers."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torchtitan.components import optim
from torchtitan.components.optim.optim import GradientClipper
from torchtitan.config import derive
from torchtitan.distributed import ParallelismContext

from stepwell.distributed.topology import Topology
from stepwell.errors import RecipeError, TrainingError
from stepwell.integrations.torchtitan.parts import joined
from stepwell.integrations.torchtitan.recipe import recipe_of
from stepwell.kernels.decision import Slot
from stepwell.loading import build_optimizer, load_recipe
from stepwell.optim.copies import MasterCopies
from stepwell.runtime.groups import parameters_of
from stepwell.runtime.guarded import GuardedOptimizer


class Optimizers(optim.OptimizersContainer):  # type: ignore[misc]
    """One optimizer for all of a rank's parameters, so that one norm decides the step."""

    @dataclass(kw_only=True, slots=True)
    class Config(optim.OptimizersContainer.Config):  # type: ignore[misc]
        recipe: dict[str, Any]

    def __init__(
        self, config: Config, *, model_parts: list[nn.Module], enable_cuda_graph: bool = False
    ) -> None:
        self.model_parts, self.model = model_parts, joined(model_parts)
        self.recipe = load_recipe(config.recipe)
        built = build_optimizer(self.model, self.recipe)
        if not isinstance(built, GuardedOptimizer):
            built = MasterCopies(built, master_bits=self.recipe.master_bits)
        self.optimizer: GuardedOptimizer = built
        self.optimizers = [built]
        self._post_init(list(parameters_of(built)))


class Optim(optim.Optim):  # type: ignore[misc]
    """The optimizer clips as it updates, and skips a step whose gradients are not finite."""

    @dataclass(kw_only=True, slots=True)
    class Config(optim.Optim.Config):  # type: ignore[misc]
        pass

    optimizers: Optimizers

    def __init__(
        self, config: Config, *, parallelism_context: ParallelismContext, **arguments: Any
    ) -> None:
        super().__init__(config, parallelism_context=parallelism_context, **arguments)
        if parallelism_context.pp_enabled:
            if any(group.layer_decay != 1 for group in self.optimizers.recipe.groups):
                raise RecipeError(
                    "layer_decay cannot count the layers of torchtitan's other pipeline stages; "
                    "give each block an lr_scale"
                )
            pipeline = parallelism_context.get_mesh("pp")
            self.optimizers.optimizer.topology = Topology(pipeline=pipeline)

    def _update(self, loss: Tensor) -> Tensor:
        self.optimizers.step()  # the container's, on which MoE models have their hooks
        result = self.optimizers.optimizer.last_step
        assert result is not None
        return result.decision[Slot.NORM]


def optim_config(job: optim.Optim.Config, sections: dict[str, Any]) -> Optim.Config:
    stock = {
        "optim": (job, optim.Optim.Config),
        "optim.optimizer": (job.optimizer, optim.OptimizersContainer.Config),
        "optim.gradient_clipper": (job.gradient_clipper, GradientClipper.Config),
    }
    for name, (config, kind) in stock.items():
        if type(config) is not kind:
            raise TrainingError(
                f"the job's {name} is a {type(config).__qualname__}, whose code stepwell would "
                f"replace; use torchtitan's {kind.__qualname__}"
            )
    if job.enable_cuda_graph:
        raise TrainingError(
            "stepwell's update is fused, not captured; unset optim.enable_cuda_graph"
        )
    optimizer = Optimizers.Config(recipe=recipe_of(job, sections).to_dict())
    derived: Optim.Config = derive(job, Optim.Config, optimizer=optimizer)
    return derived
