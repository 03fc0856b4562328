// A C entry point to the swap-in kernel in SGLang's headers, for `hisparse bench swap --peer`.
// hisparse/bench/swap/contenders.py names the pointers.
#include "kvcacheio/hisparse.cuh"

template <int TopK, int HotRows, bool IsV4>
static int launch(void** p, long batch, long host_rows, long row_bytes, cudaStream_t stream) {
  constexpr int kThreads = 960;  // SGLang's default swap_in_block_size
  auto kernel = sglang::load_cache_to_device_buffer_kernel<
      kThreads, TopK, HotRows, true, IsV4, 1, false, false, false, false, false, int32_t, int64_t>;
  const size_t shared = sglang::SmemLayout<TopK, HotRows>::BYTES;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
  kernel<<<batch, kThreads, shared, stream>>>(
      (int*)p[0], (int*)p[1], (int64_t*)p[2], (int*)p[3], nullptr, 0, nullptr, p[4], nullptr, p[5],
      nullptr, (int*)p[6], (int64_t*)p[7], (int*)p[8], (int16_t*)p[9], (int*)p[10], HotRows + 1,
      host_rows, HotRows, TopK, TopK, 1, row_bytes, nullptr, nullptr, nullptr, 0);
  return cudaGetLastError();
}

extern "C" int swap_in(int top_k, void** p, long batch, long host_rows, cudaStream_t stream) {
  if (top_k == 512) return launch<512, 1024, true>(p, batch, host_rows, 584, stream);
  if (top_k == 2048) return launch<2048, 4096, false>(p, batch, host_rows, 656, stream);
  return -1;
}
