"""The elements of MX formats and their packing, with no PyTorch to import."""

import ml_dtypes
import numpy as np

ELEMENTS = {
    "mxfp8_e4m3": ml_dtypes.float8_e4m3fn,
    "mxfp8_e5m2": ml_dtypes.float8_e5m2,
    "mxfp6_e2m3": ml_dtypes.float6_e2m3fn,
    "mxfp6_e3m2": ml_dtypes.float6_e3m2fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
}


def bits_of(format):
    return ml_dtypes.finfo(ELEMENTS[format]).bits


def packed(codes, format):
    bits = np.unpackbits(codes[..., None], axis=-1, count=bits_of(format), bitorder="little")
    length = codes.shape[-1] * bits_of(format)
    return np.packbits(bits.reshape(*codes.shape[:-1], length), axis=-1, bitorder="little")
