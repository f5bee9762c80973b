"""On SIGUSR1, a process writes to address 0 from a real kernel, which ruins its CUDA context."""

import signal

PTX = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry fault() {
  .reg .u64 address;
  mov.u64 address, 0;
  st.global.u32 [address], 1;
  ret;
}
\0"""


def fault(*_):
    from cuda.bindings import driver

    _, module = driver.cuModuleLoadData(PTX)
    _, kernel = driver.cuModuleGetFunction(module, b"fault")
    driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
    print("fault:", driver.cuCtxSynchronize()[0].name, flush=True)


signal.signal(signal.SIGUSR1, fault)
