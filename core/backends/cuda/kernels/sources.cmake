# Our own kernels. nvcc compiles them for the GPU, and the host compiler for the emulator.
set(kernel_sources adapters.cu attention.cu block_scaled.cu convolution.cu cross_entropy.cu dispatch.cu divergence.cu
  elementwise.cu embedding.cu linear.cu norm.cu microscaling.cu optimizer.cu quantize.cu router.cu scaled_products.cu
  scan_backward.cu scan_forward.cu)
list(TRANSFORM kernel_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
