// DLPack arrays to the kernels' views. The public ops give users their errors; these checks keep
// memory safe for a caller who reaches the registered operators directly or through a compiled
// graph.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <stdexcept>
#include <string>

#include "core/kernels.h"

namespace lengthwise {

namespace nb = nanobind;

using Array = nb::ndarray<nb::device::cpu>;
using Optional = std::optional<Array>;
using Mask = nb::ndarray<nb::device::cpu, bool, nb::ndim<2>>;
using Integers = nb::ndarray<nb::device::cpu, Index, nb::ndim<1>>;
using Shape = std::initializer_list<Index>;

inline void require(bool condition, const char* name, const char* complaint) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + complaint);
}

inline Index extent(const Array& array, const char* name, size_t axis) {
  require(axis < array.ndim(), name, "has too few axes");
  return array.shape(axis);
}

inline Tensor view(const Array& array, const char* name, Shape shape) {
  constexpr nb::dlpack::dtype kBfloat16{std::uint8_t(nb::dlpack::dtype_code::Bfloat), 16, 1};
  Tensor tensor{static_cast<char*>(array.data()), {}, array.dtype() == kBfloat16};
  require(tensor.bf16 || array.dtype() == nb::dtype<float>(), name, "must be float32 or bfloat16");
  require(array.ndim() == shape.size(), name, "has the wrong number of axes");
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    require(Index(array.shape(axis)) == shape.begin()[axis], name, "has the wrong shape");
    tensor.strides[axis] = array.stride(axis);
  }
  require(tensor || array.size() == 0, name, "has no storage");
  return tensor;
}

inline Tensor view(const std::optional<Array>& array, const char* name, Shape shape) {
  return array ? view(*array, name, shape) : Tensor{};
}

// The kernels look for a row's elements along the fourth axis.
inline Tensor rows(Tensor tensor, int axes) {
  std::swap(tensor.strides[axes - 1], tensor.strides[3]);
  return tensor;
}

// A view whose rows the kernels use directly, as plain floats.
inline Tensor float_rows(const Array& array, const char* name, Shape shape) {
  const Tensor tensor = rows(view(array, name, shape), shape.size());
  require(!tensor.bf16, name, "must be float32");
  require(array.size() == 0 || shape.end()[-1] == 1 || tensor.strides[3] == 1, name,
          "must have contiguous rows");
  return tensor;
}

// A view of freshly allocated memory.
inline Tensor output(const std::optional<Array>& array, const char* name, Shape shape) {
  const Tensor tensor = view(array, name, shape);
  if (tensor) advise_huge_pages(tensor.data, array->nbytes());
  return tensor;
}

inline std::vector<Sequence> sequences(Index B, Index T, const std::optional<Mask>& mask,
                                       const std::optional<Integers>& offsets) {
  std::vector<Sequence> all;
  if (offsets) {
    const Index N = Index(offsets->shape(0)) - 1;
    require(B == 1, "cu_seqlens", "needs a batch of 1");
    require(N >= 0 && (*offsets)(0) == 0 && (*offsets)(N) == T, "cu_seqlens",
            "must run from 0 to T");
    for (Index n = 0; n < N; ++n) {
      require((*offsets)(n) <= (*offsets)(n + 1), "cu_seqlens", "must not decrease");
      all.push_back({0, (*offsets)(n), (*offsets)(n + 1), {}});
    }
  } else {
    for (Index b = 0; b < B; ++b) all.push_back({b, 0, T, {}});
  }
  if (!mask) return all;
  require(Index(mask->shape(0)) == B && Index(mask->shape(1)) == T, "mask", "has the wrong shape");
  for (Sequence& sequence : all) {
    sequence.unmasked.emplace();
    for (Index t = sequence.begin; t < sequence.end; ++t) {
      if ((*mask)(sequence.batch, t)) sequence.unmasked->push_back(t);
    }
  }
  return all;
}

// Runs a kernel while other Python threads go on.
template <class Args>
void launch(const Args& args, int threads) {
  const nb::gil_scoped_release release;
  run(args, threads);
}

void bind_recurrence(nb::module_& module);
void bind_ccq(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_copying(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_lstm(nb::module_& module);
void bind_decoding(nb::module_& module);

}  // namespace lengthwise
