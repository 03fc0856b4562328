#!/usr/bin/env bash
# Builds vLLM's own CPU kernels for DeepSeek-V4, which its wheel lacks.   usage: build-kernels.sh PYTHON CSRC
set -euo pipefail
python=$1 csrc=$2
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$(dirname "$0")/avx512.h" "$work"
cd "$work"

# gcc 12.2 stops with an internal error on this array bound.
sed -i '/alignas(64)/s/kBLOCK_H_MAX/16/' "$csrc/cpu/sgl-kernels/flash_mla.cpp"
# Register the operators that avx512.h lets us build.
sed -i '/^#if defined(__AVX512BF16__) .* defined(__AVX512VNNI__)$/c#if 1' "$csrc/cpu/torch_bindings.cpp"

flags="-std=gnu++20 -w -Wno-psabi -fPIC -fopenmp -mavx2 -mfma -mf16c -DNDEBUG -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED
  -DTORCH_EXTENSION_NAME=_C -DPy_LIMITED_API=3 -I$csrc -I$headers
  -isystem $site/torch/include -isystem $site/torch/include/torch/csrc/api/include"
libs="-L$site/torch/lib -Wl,-rpath,$site/torch/lib -ltorch -ltorch_cpu -lc10 -fopenmp"

build() {  # FLAGS HEADER FILE...
  g++ $flags $1 -x c++-header "$2" -o "$2.gch"
  for file in "${@:3}"; do g++ $flags $1 -include "$2" -c "$csrc/cpu/$file.cpp"; done
}
echo '#include <torch/all.h>' >torch.h
build -O1 torch.h torch_bindings utils cpu_isa layernorm activation cpu_fused_moe sgl-kernels/{mhc,topk} &
build "-O2 -fno-strict-aliasing -mtune=znver3 -mmove-max=256 -mstore-max=256 -DCPU_CAPABILITY=AVX512" avx512.h \
  sgl-kernels/{gemm,bmm,store_cache,flash_mla,compressor,paged_mqa_logits,indexer}
wait $!

# Every operator that was left out throws when it is called.
printf '#include <stdexcept>\nextern "C" void not_built() { throw std::runtime_error("operator not built"); }\n' >absent.cc
g++ -shared -fPIC ./*.o absent.cc $libs -o probe.so
absent=$(ldd -r probe.so 2>&1 | awk '/undefined symbol/ && $3 !~ /^_?Py/ {print "-Wl,--defsym," $3 "=not_built"}' | sort -u)
g++ -shared -fPIC ./*.o absent.cc $absent $libs -o "$site/vllm/_C.abi3.so"
# vLLM picks one of three names by the CPU's instructions.
for name in _C_AVX2 _C_AVX512; do ln -sf _C.abi3.so "$site/vllm/$name.abi3.so"; done
