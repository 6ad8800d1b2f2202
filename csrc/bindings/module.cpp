// The extension module. It is built once per instruction set, under the name LENGTHWISE_MODULE.
#include "bindings/arrays.h"

namespace lengthwise {
namespace {

// The wider builds that this processor and its operating system can run, widest first. Python asks
// the narrowest build, because merely importing a wider one may execute its instructions.
nb::list wider_builds() {
  nb::list names;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    names.append("avx512");
  }
  if (avx2) names.append("avx2");
#endif
  return names;
}

void multiply_add(Index flops, int threads) { launch(FmaLimit{flops}, threads); }

}  // namespace
}  // namespace lengthwise

// The indirection expands the name before NB_MODULE pastes it.
#define LENGTHWISE_DEFINE(name, variable) NB_MODULE(name, variable)

LENGTHWISE_DEFINE(LENGTHWISE_MODULE, module) {
  module.def("wider_builds", lengthwise::wider_builds);
  module.def("multiply_add", lengthwise::multiply_add);
  lengthwise::bind_recurrence(module);
  lengthwise::bind_ccq(module);
  lengthwise::bind_attention(module);
  lengthwise::bind_copying(module);
  lengthwise::bind_layers(module);
  lengthwise::bind_lstm(module);
  lengthwise::bind_decoding(module);
}
