// The boundary with Python: array types, and the shape check that every binding starts with.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

namespace nb = nanobind;
using namespace nb::literals;

// Bind every Out with .noconvert(): a converted copy would take the writes and be thrown away.
template <typename T, int Dims>
using Out = nb::ndarray<T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;
template <typename T, int Dims>
using In = Out<const T, Dims>;

template <typename Array>
void require_shape(const char* name, const Array& array, std::initializer_list<size_t> shape) {
  size_t axis = 0;
  for (const size_t size : shape) {
    if (array.shape(axis) != size) {
      throw std::invalid_argument(std::string(name) + ": axis " + std::to_string(axis) + " has size " +
                                  std::to_string(array.shape(axis)) + ", not " + std::to_string(size));
    }
    ++axis;
  }
}

template <typename... Columns>
void require_length(size_t length, const Columns&... columns) {
  (require_shape("column", columns, {length}), ...);
}

template <size_t Width>
nb::object copy_of(std::vector<std::array<int64_t, Width>>& rows) {
  return nb::ndarray<nb::numpy, int64_t>(rows.data(), {rows.size(), Width}).cast(nb::rv_policy::copy);
}

void bind_data(nb::module_& module);
void bind_feeds(nb::module_& module);
void bind_nn(nb::module_& module);
void bind_paper(nb::module_& module);
void bind_plasticity(nb::module_& module);
void bind_sim(nb::module_& module);
void bind_stages(nb::module_& module);
void bind_stream(nb::module_& module);
