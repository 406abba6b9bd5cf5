"""Train a diffusers U-Net, with an EMA that the optimizer keeps. See docs/diffusion-ema.md.

python examples/diffusion_ema.py
"""

import argparse

import torch
from diffusers import DDPMScheduler, UNet2DModel
from torch import Tensor, nn

import stepwell

NOISE = DDPMScheduler(num_train_timesteps=100, beta_schedule="squaredcos_cap_v2")


def discs(count: int, seed: int) -> Tensor:
    """Pictures of 8 by 8 pixels, each of one bright disc."""
    x, y = 2 + 3 * torch.rand(2, count, 1, 1, 1, generator=torch.Generator().manual_seed(seed))
    pixels = torch.arange(8)
    return (2 - torch.hypot(pixels - x, pixels[:, None] - y)).clamp(-1, 1)


def denoising_loss(unet: nn.Module, images: Tensor, generator: torch.Generator | None) -> Tensor:
    noise = torch.randn(images.shape, generator=generator).to(images.device)
    times = torch.randint(len(NOISE), [len(images)], generator=generator).to(images.device)
    return (unet(NOISE.add_noise(images, noise, times), times).sample - noise).square().mean()


@torch.no_grad()
def evaluate(unet: nn.Module, images: Tensor) -> float:
    """Its own generator gives the same noise each time, and leaves training's noise alone."""
    unet.eval()
    loss = denoising_loss(unet, images, torch.Generator().manual_seed(0))
    unet.train()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/diffusion")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    unet = UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(16, 16),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    ).to(device)
    loader = stepwell.DataLoader(discs(64, seed=0), batch_size=16, shuffle=True)
    held_out = discs(32, seed=1).to(device)
    recipe = {
        "optimizer": {"name": "adamw", "lr": 3e-3, "ema_decay": 0.999, "ema_warmup": True},
        "schedule": {"name": "constant", "total_steps": args.steps},
        "clip": {"norm": 1.0},
    }
    stepper = stepwell.Stepper(unet, recipe, batches_per_epoch=len(loader))

    state = {"model": unet, "stepper": stepper, "data": loader}
    with stepwell.Checkpoints(args.out, state, keep=2) as checkpoints:
        checkpoints.resume()
        while not stepper.done:
            for images in loader:
                stepper.backward(denoising_loss(stepper.model, images.to(device), None))
                report = stepper.step()
                if report.step % args.save_every == 0 or stepper.done:
                    metrics = {"eval_loss": evaluate(unet, held_out)}
                    with stepper.averaged():
                        metrics["ema_loss"] = evaluate(unet, held_out)
                    checkpoints.save(report.step, metrics)  # outside the block, which refuses it
                    print(f"step {report.step}:", *(f"{k} {v:.4f}" for k, v in metrics.items()))
                if stepper.done:
                    break


if __name__ == "__main__":
    main()
