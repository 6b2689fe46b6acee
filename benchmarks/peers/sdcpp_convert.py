"""sdcpp_convert.py SRC OUT TYPE: stable-diffusion.cpp's converter, from the stable-diffusion-cpp-python package."""

import sys

from stable_diffusion_cpp import StableDiffusion

source, out, kind = sys.argv[1:]
sys.exit(not StableDiffusion(verbose=False).convert(source, output_path=out, output_type=kind))
