"""Small copies of large designs, with seeded weights, from today's default exporter.

Each function writes its model to `path`, and returns its requests.
"""

import diffusers
import numpy as np
import torch
import transformers
from torch.export import Dim

from benchmarks.sweeps.published.prepare.pictures import photos
from benchmarks.sweeps.published.prepare.sources import Call, confirmed, export

_BATCH = Dim("batch", max=64)
_SAM_SIDE = 256


def _seeded(design, *arguments, **settings):
    """Each layer keeps the size of its inputs. With the libraries' own weights, they vanish."""
    torch.manual_seed(0)
    model = design(*arguments, **settings).eval()
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return model


def _sides_in_steps(step):
    return {0: _BATCH, 2: step * Dim("h", min=2, max=128), 3: step * Dim("w", min=2, max=128)}


def _sam():
    configuration = transformers.SamConfig(
        vision_config={
            "hidden_size": 64,
            "mlp_dim": 128,
            "output_channels": 64,
            "num_pos_feats": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": _SAM_SIDE,
            "window_size": 7,
            "global_attn_indexes": [1],
        },
        prompt_encoder_config={"hidden_size": 64, "image_size": _SAM_SIDE},
        mask_decoder_config={"hidden_size": 64, "mlp_dim": 128, "num_attention_heads": 2},
    )
    return _seeded(transformers.SamModel, configuration)


def sam_encoder(path):
    module = Call(_sam(), lambda model, pixels: model.vision_encoder(pixels).last_hidden_state)
    requests = photos("pixel_values", [(rows, _SAM_SIDE, _SAM_SIDE) for rows in (1, 2, 1)])
    export(module, path, requests[1], {"pixel_values": {0: _BATCH}}, ["image_embeddings"])
    return confirmed(module, path, requests)


def sam_decoder(path):
    def masks(model, embeddings, points, labels):
        found = model(image_embeddings=embeddings, input_points=points, input_labels=labels)
        return found.pred_masks, found.iou_scores

    module, random, requests = Call(_sam(), masks), np.random.default_rng(0), []
    for shape in ((1, 1, 1), (2, 1, 4), (1, 1, 5), (3, 1, 2)):
        (photo,) = photos("pixels", [(shape[0], _SAM_SIDE, _SAM_SIDE)])
        embeddings = module.model.get_image_embeddings(torch.from_numpy(photo["pixels"]))
        requests.append(
            {
                "image_embeddings": embeddings.contiguous().numpy(),
                "input_points": random.uniform(0, _SAM_SIDE, (*shape, 2)).astype(np.float32),
                "input_labels": random.integers(0, 2, shape),
            }
        )
    # With a free number of prompts, the exporter writes a graph that does not run.
    prompts = {0: _BATCH, 2: Dim("points", max=64)}
    axes = {"image_embeddings": {0: _BATCH}, "input_points": prompts, "input_labels": prompts}
    export(module, path, requests[1], axes, ["pred_masks", "iou_scores"])
    return confirmed(module, path, requests)


def _depths(model, pixels):
    """Runs the model, without the `int()` in its head that would freeze the output's size."""
    sides, head = pixels.shape[2:], model.head
    features = model.neck(model.backbone(pixels).feature_maps, *(side // 14 for side in sides))
    small = head.conv1(features[-1])
    large = torch.nn.functional.interpolate(small, sides, mode="bilinear", align_corners=True)
    return head.conv3(head.conv2(large).relu()).relu().squeeze(1)


def depth(path):
    backbone = transformers.Dinov2Config(
        hidden_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        image_size=518,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    configuration = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=64,
        neck_hidden_sizes=[16, 16, 32, 64],
        fusion_hidden_size=16,
        head_hidden_size=8,
    )
    model = _seeded(transformers.DepthAnythingForDepthEstimation, configuration)
    # Its last layer is a ReLU, and a depth is a sum of positive features.
    model.head.conv3.weight.data.abs_()
    module = Call(model, _depths)
    requests = photos("pixel_values", [(1, 224, 224), (2, 154, 210), (1, 518, 518), (1, 392, 518)])
    export(module, path, requests[1], {"pixel_values": _sides_in_steps(14)}, ["predicted_depth"])
    return confirmed(module, path, requests)


def diffusion(path):
    """Stable Diffusion's U-Net. A batch of 2 is one picture with and without its prompt."""
    model = _seeded(
        diffusers.UNet2DConditionModel,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
    )
    module, random = Call(model, lambda unet, *x: unet(*x).sample), np.random.default_rng(0)
    steps = ((2, 64, 64, 981), (2, 32, 48, 501), (1, 64, 64, 1), (4, 16, 16, 261), (2, 96, 64, 741))
    requests = [
        {
            "sample": random.standard_normal((rows, 4, height, width), np.float32),
            "timestep": np.full(rows, step),
            "encoder_hidden_states": random.standard_normal((rows, 77, 32), np.float32),
        }
        for rows, height, width, step in steps
    ]
    axes = {"sample": _sides_in_steps(2), "timestep": {0: _BATCH}}
    axes["encoder_hidden_states"] = {0: _BATCH, 1: Dim("tokens", max=512)}
    export(module, path, requests[1], axes, ["noise"])
    return confirmed(module, path, requests)
