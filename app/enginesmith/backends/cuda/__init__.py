"""CUDA behind one small interface, by cuda-bindings or pycuda."""

from enginesmith.backends.cuda.interface import Cuda
from enginesmith.backends.interface import DeviceError
from enginesmith.system.settings import CudaBinding


def open_cuda(binding: CudaBinding) -> Cuda:
    """Device 0's primary context, which TensorRT uses too, made current on this thread."""
    if binding == "pycuda":
        try:
            from enginesmith.backends.cuda.pycuda import PyCuda
        except ImportError as error:
            raise DeviceError(
                f"pycuda cannot be imported ({error}). Install the 'pycuda' extra, "
                "or unset ENGINESMITH_CUDA."
            ) from None
        return PyCuda()
    from enginesmith.backends.cuda.bindings import CudaBindings

    return CudaBindings()
