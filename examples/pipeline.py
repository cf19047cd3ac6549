"""Generate an image with a diffusers pipeline that does not fit in memory.

    python examples/pipeline.py black-forest-labs/FLUX.1-schnell --vram 6GiB --steps 4
    python examples/pipeline.py

Without a model it builds a small pipeline with random weights, which needs no download, runs it in
a third of its size, and checks the image against the fully loaded pipeline's.
"""

import argparse
import logging
import sys
import tempfile

import diffusers
import torch

import noria


def generate(pipe, steps, **arguments):
    generator = torch.Generator().manual_seed(0)
    return pipe(num_inference_steps=steps, generator=generator, **arguments).images[0]


def report(run):
    print(run.plan())
    for name, part in run.stats().components.items():
        print(
            f"{name}: read {part.bytes_read / 2**20:.1f} MiB in {part.load_seconds:.2f} s, "
            f"waited {part.stall_seconds:.2f} s"
        )


def run_model(args):
    pipe = noria.load(args.model, vram=args.vram, ram=args.ram, dtype=args.dtype)
    generate(pipe, args.steps, prompt=args.prompt).save(args.output)
    report(noria.find(pipe))
    print(f"saved {args.output}")


def small_pipeline():
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return diffusers.LDMPipeline(diffusers.VQModel(), unet, diffusers.DDIMScheduler())


def run_demo(args):
    with tempfile.TemporaryDirectory() as folder:
        small_pipeline().save_pretrained(folder)
        pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
        expected = generate(pipe, args.steps)
        size = sum(p.nbytes for part in (pipe.unet, pipe.vqvae) for p in part.parameters())
        with noria.offload(pipe, device="cpu", ram=size // 3) as run:
            image = generate(pipe, args.steps)
            report(run)
    if image != expected:
        sys.exit("the image differs from the loaded pipeline's")
    print("the image is the loaded pipeline's, pixel for pixel")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help="a text-to-image pipeline: a hub name or a folder")
    parser.add_argument("--prompt", default="a wooden water wheel on a river at dawn")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--vram", default="auto")
    parser.add_argument("--ram", default="auto")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--output", default="image.png")
    args = parser.parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("noria").setLevel(logging.INFO)
    (run_model if args.model else run_demo)(args)


if __name__ == "__main__":
    main()
