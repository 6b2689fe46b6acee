"""diffusers_to_kohya.py LORA OUT: diffusers' own conversion of a LoRA's names."""

import sys

from diffusers.utils import convert_state_dict_to_kohya
from safetensors.torch import load_file, save_file

save_file(convert_state_dict_to_kohya(load_file(sys.argv[1])), sys.argv[2])
