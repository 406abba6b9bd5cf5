"""PPO with an actor and a critic, each with its own optimizer. See docs/actor-critic.md.

    python examples/actor_critic.py

A prompt is two digits, the action is a third, and the reward is 1 for the larger of the two.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import stepwell

UPDATES = 4
"""The actor's updates on each batch of rollouts."""


class KLController:
    """Adapts the weight of the KL penalty. Its two state methods get it into the checkpoint."""

    def __init__(self, target: float) -> None:
        self.target, self.weight = target, 0.1

    def update(self, kl: float) -> None:
        self.weight *= 1.1 if kl > self.target else 1 / 1.1

    def state_dict(self) -> dict[str, float]:
        return {"weight": self.weight}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.weight = state["weight"]


def network(outputs: int) -> nn.Module:
    layers = nn.Embedding(10, 16), nn.Flatten(), nn.Linear(32, 64), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(64, outputs))


def improve(
    actor: stepwell.Stepper, critic: stepwell.Stepper, controller: KLController, prompts: Tensor
) -> dict[str, float]:
    """One round of PPO: roll out, then update the actor several times and the critic once."""
    with torch.no_grad():
        before = Categorical(logits=actor.model(prompts))
        actions = before.sample()
        rewards = (actions == prompts.amax(dim=1)).float()
    values = critic.model(prompts).squeeze(1)
    advantages = rewards - values.detach()

    for update in range(1, UPDATES + 1):
        policy = Categorical(logits=actor.model(prompts))
        ratio = (policy.log_prob(actions) - before.log_prob(actions)).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        kl = torch.distributions.kl_divergence(before, policy).mean()
        actor.backward(controller.weight * kl - gain)
        actor.step(advance=update == UPDATES)  # the schedule moves once a round
    controller.update(kl.item())

    critic.backward((values - rewards).square().mean())
    return {"reward": rewards.mean().item(), "value_loss": critic.step().loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/ppo")
    parser.add_argument("--steps", type=int, default=100, help="rounds of PPO")
    parser.add_argument("--save-every", type=int, default=20)
    args = parser.parse_args()

    torch.manual_seed(0)
    schedule = {"name": "linear", "total_steps": args.steps}
    shared = {"schedule": schedule, "clip": {"norm": 1.0}}
    actor = stepwell.Stepper(network(10), {"optimizer": {"lr": 5e-3}, **shared})
    critic = stepwell.Stepper(network(1), {"optimizer": {"lr": 1e-2}, **shared})
    controller = KLController(target=0.02)
    prompts = torch.cartesian_prod(torch.arange(10), torch.arange(10)).repeat(4, 1)
    loader = stepwell.DataLoader(prompts, batch_size=100, shuffle=True)

    state = {
        "model": actor.model,
        "stepper": actor,
        "critic": critic.model,
        "critic_stepper": critic,
        "controller": controller,
        "data": loader,
    }
    best = stepwell.Best("reward", "max", count=1)
    with stepwell.Checkpoints(
        args.out, state, every=args.save_every, keep=2, keep_best=best
    ) as checkpoints:
        checkpoints.resume()
        while not actor.done:
            for batch in loader:
                metrics = improve(actor, critic, controller, batch)
                if checkpoints.save_if_due(actor.schedule_step, metrics):
                    print(f"round {actor.schedule_step}: reward {metrics['reward']:.2f}")
                if actor.done:
                    break


if __name__ == "__main__":
    main()
