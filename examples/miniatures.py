"""The names and shapes of two real designs, at a tiny fraction of their width and in their original naming."""

WIDTH = 32
FLUX_WIDTH = 256  # One row of a K-quant block.


def layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def merged(parts):
    return {name: shape for part in parts for name, shape in part.items()}


def flux(w=FLUX_WIDTH, head=128):
    shapes = layer("img_in", w, 64) | layer("txt_in", w, 4096)
    for name, inputs in (("time_in", 256), ("vector_in", 768), ("guidance_in", 256)):
        shapes |= layer(f"{name}.in_layer", w, inputs) | layer(f"{name}.out_layer", w, w)
    norms = {"norm.query_norm.scale": (head,), "norm.key_norm.scale": (head,)}
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        shapes |= under(f"{stream}_attn", layer("qkv", 3 * w, w) | layer("proj", w, w) | norms)
        shapes |= layer(f"{stream}_mod.lin", 6 * w, w)
        shapes |= layer(f"{stream}_mlp.0", 4 * w, w) | layer(f"{stream}_mlp.2", w, 4 * w)
    single = layer("linear1", 7 * w, w) | layer("linear2", w, 5 * w) | layer("modulation.lin", 3 * w, w) | norms
    shapes |= under("single_blocks.0", single) | under("single_blocks.1", single)
    return shapes | layer("final_layer.adaLN_modulation.1", 2 * w, w) | layer("final_layer.linear", 64, w)


def sd1():
    parts = {"model.diffusion_model": _unet(), "first_stage_model": vae()}
    parts["cond_stage_model.transformer.text_model"] = _clip()
    return merged(under(prefix, shapes) for prefix, shapes in parts.items())


def vae(w=WIDTH):
    resnet = layer("norm1", w) | layer("conv1", w, w, 3, 3) | layer("norm2", w) | layer("conv2", w, w, 3, 3)
    attention = layer("norm", w) | merged(layer(name, w, w, 1, 1) for name in ("q", "k", "v", "proj_out"))
    shapes = layer("quant_conv", 8, 8, 1, 1) | layer("post_quant_conv", 4, 4, 1, 1)
    for half, way, inputs, outputs, depth in (("encoder", "down", 3, 8, 2), ("decoder", "up", 4, 3, 3)):
        body = layer("conv_in", w, inputs, 3, 3) | layer("norm_out", w) | layer("conv_out", outputs, w, 3, 3)
        body |= under("mid.block_1", resnet) | under("mid.attn_1", attention) | under("mid.block_2", resnet)
        body |= merged(under(f"{way}.{level}.block.{n}", resnet) for level in range(4) for n in range(depth))
        resampled = range(3) if way == "down" else range(1, 4)
        body |= merged(layer(f"{way}.{level}.{way}sample.conv", w, w, 3, 3) for level in resampled)
        shapes |= under(half, body)
    return shapes


def _clip(w=WIDTH):
    block = merged(layer(f"self_attn.{name}_proj", w, w) for name in ("q", "k", "v", "out"))
    block |= layer("layer_norm1", w) | layer("layer_norm2", w) | layer("mlp.fc1", 4 * w, w) | layer("mlp.fc2", w, 4 * w)
    shapes = {"embeddings.token_embedding.weight": (1000, w), "embeddings.position_embedding.weight": (77, w)}
    return shapes | merged(under(f"encoder.layers.{n}", block) for n in range(2)) | layer("final_layer_norm", w)


def _unet(w=WIDTH):
    shapes = layer("time_embed.0", 4 * w, w) | layer("time_embed.2", 4 * w, 4 * w)
    shapes |= layer("input_blocks.0.0", w, 4, 3, 3) | layer("out.0", w) | layer("out.2", 4, w, 3, 3)
    for n in range(1, 12):
        shapes |= under(f"input_blocks.{n}.0", _resnet(w, w) if n % 3 else layer("op", w, w, 3, 3))
        shapes |= under(f"input_blocks.{n}.1", _transformer(w) if n % 3 and n < 9 else {})
    for n, block in enumerate((_resnet(w, w), _transformer(w), _resnet(w, w))):
        shapes |= under(f"middle_block.{n}", block)
    for n in range(12):
        blocks = [_resnet(2 * w, w)] + [_transformer(w)] * (n > 2) + [layer("conv", w, w, 3, 3)] * (n in (2, 5, 8))
        shapes |= merged(under(f"output_blocks.{n}.{place}", block) for place, block in enumerate(blocks))
    return shapes


def _resnet(inputs, w):
    shapes = layer("in_layers.0", inputs) | layer("in_layers.2", w, inputs, 3, 3) | layer("emb_layers.1", w, 4 * w)
    shapes |= layer("out_layers.0", w) | layer("out_layers.3", w, w, 3, 3)
    return shapes | (layer("skip_connection", w, inputs, 1, 1) if inputs != w else {})


def _transformer(w):
    attention = {f"to_{name}.weight": (w, w) for name in "qkv"} | layer("to_out.0", w, w)
    block = under("attn1", attention) | under("attn2", attention) | merged(layer(f"norm{n}", w) for n in (1, 2, 3))
    block |= layer("ff.net.0.proj", 8 * w, w) | layer("ff.net.2", w, 4 * w)
    ends = layer("norm", w) | layer("proj_in", w, w, 1, 1) | layer("proj_out", w, w, 1, 1)
    return ends | under("transformer_blocks.0", block)
