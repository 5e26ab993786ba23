"""Which rows are measured, by section."""

from functools import partial

import ablation_rows
import ampere_rows
import example_rows
import flash_attention_rows
import linalg_rows
import mla_rows
import model_rows
import product_rows
import quantized_rows
import serving_rows
import variant_rows
from attention_rows import Shape, backward_row, both_masks, forward_row, sigmoid_row, table
from rows import Rows

_MAIN = both_masks((128, 1024), (128, 4096), (128, 16384), (64, 4096), (256, 4096))
_TRAINED = both_masks((128, 4096), (128, 16384), (64, 4096))
_UNTUNED = [
    Shape(128, 777, causal=True),
    Shape(128, 5000),
    Shape(128, 5000, causal=True, grouped=(32, 8)),
    Shape(112, 3000),
    Shape(160, 2500, causal=True),
    Shape(64, 1500),
]


def _matmuls(*shapes: tuple[int, int, int]) -> Rows:
    return {"matmul {} x {} x {}".format(*x): partial(product_rows.matmul_row, *x) for x in shapes}


SECTIONS: dict[str, Rows] = {
    "Main rows": (
        table("attention", forward_row, _MAIN)
        | table("backward", backward_row, both_masks((128, 4096)))
        | serving_rows.paged_rows()
        | _matmuls(*((x, x, x) for x in (2048, 4096, 8192)))
    ),
    "Shapes of odd sizes": (
        table("attention", forward_row, _UNTUNED)
        | table("backward", backward_row, [Shape(128, 3000, causal=True, grouped=(32, 8))])
        | _matmuls((1234, 8192, 5120), (6500, 2304, 9216), (384, 4096, 14336))
    ),
    "The shapes of deployed models": model_rows.rows(),
    "Shapes drawn from models' configs": model_rows.drawn_rows(),
    "Experts and a vocabulary": model_rows.expert_rows(),
    "Beside FlashAttention 3 and 4": (
        table("forward", flash_attention_rows.forward_row, _MAIN)
        | table("training", flash_attention_rows.training_row, _TRAINED)
    ),
    "More attention": (
        table("attention", forward_row, [Shape(96, 3000), Shape(192, 2500, causal=True)])
        | table("backward", backward_row, both_masks((128, 16384), (64, 4096)))
        | serving_rows.ragged_rows()
        | mla_rows.rows()
        | variant_rows.rows()
        | table("sigmoid attention", sigmoid_row, both_masks((128, 4096)))
    ),
    "More products": (
        _matmuls((4096, 14336, 4096), (5000, 3072, 7168), (777, 11008, 4096)) | product_rows.rows()
    ),
    "Beside DeepGEMM and Humming": quantized_rows.rows(),
    "Other targets and fused layers": ampere_rows.rows(),
    "Scans and atomics": example_rows.rows(),
    "From linalg": linalg_rows.rows(),
    "Ablation": ablation_rows.rows(),
}
