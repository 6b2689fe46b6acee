"""Upscalers, which belong to no family."""

from weightsmith.architectures.schema import Network, variant
from weightsmith.architectures.table import Table

# ESRGAN has three spellings: its second release's, Real-ESRGAN's, and the first release's numbered one.
_ESRGAN = """
RRDB_trunk.{i}.RDB[1,2,3] / body.{i}.rdb[1,2,3] / model.1.sub.{i}.RDB[1,2,3]
    conv[1,2,3,4,5] / conv[1,2,3,4,5].0  | conv ?
conv_[first,last]                        | conv ? optional
trunk_conv / conv_body                   | conv ? optional
upconv[1,2] / conv_up[1,2]               | conv ? optional
HRconv / conv_hr                         | conv ? optional
model.[{j},1.sub.{j}]                    | conv ? optional
"""

_SWIN = """
conv_[first,after_body]                    | conv ?
conv_[before_upsample.0,up1,up2,hr,last]   | conv ? optional
upsample.{j}                               | conv ? optional
[norm,patch_embed.norm]                    | layer_norm ?
layers.{i}.conv[,.{j}]                     | conv ? optional
layers.{i}.residual_group.blocks.{j}
    norm[1,2]                              | layer_norm ?
    attn.[qkv,proj]                        | linear ?
    attn.relative_position_bias_table      | parameter ?
    attn.relative_position_index           | buffer ? optional
    attn_mask                              | buffer ? optional
    mlp.fc[1,2]                            | linear ?
    conv_block.cab.[,3.attention.]{k}      | conv ? if=hybrid
"""


def _upscaler(title: str, text: str, signs: str, *variants: tuple[str, dict[str, int]]) -> Network:
    return Network("upscaler", title, Table("original", text, signs=signs), [variant(*v) for v in variants])


NETWORKS = (
    _upscaler("ESRGAN", _ESRGAN, "RDB1 rdb1", ("esrgan", {})),
    _upscaler("Real-ESRGAN Compact", "body.0 | conv ?,3\nbody.{i} | conv ?", "body", ("realesrgan-compact", {})),
    _upscaler("Swin upscaler", _SWIN, "residual_group", ("swinir", {}), ("hat", {"hybrid": 1})),
)
