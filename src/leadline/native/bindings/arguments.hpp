// Reads the arguments of a live call straight from NumPy's structures. nanobind's arrays and the buffer protocol both
// allocate for each array, and together cost a microsecond a call.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>
#include <vector>

#define PY_ARRAY_UNIQUE_SYMBOL leadline_numpy_api  // stream.cpp imports it for every file
#ifndef LEADLINE_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include "arrays.hpp"
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include "data/levels.hpp"

namespace leadline {

[[noreturn]] inline void raise_error(const std::string& message) {
  PyErr_SetString(nb::module_::import_("leadline").attr("LeadlineError").ptr(), message.c_str());
  throw nb::python_error();
}

[[noreturn]] inline void reject(const char* name, const char* expected, nb::handle value) {
  PyErr_Clear();
  raise_error(std::string("`") + name + "` must be " + expected + ", not " + nb::repr(value).c_str() + ".");
}

inline int64_t read_time(nb::handle ts) {
  if (PyArray_IsScalar(ts.ptr(), Long)) return PyArrayScalar_VAL(ts.ptr(), Long);
  const int64_t value = PyLong_AsLongLong(ts.ptr());
  if (value == -1 && PyErr_Occurred()) reject("ts", "a whole number of nanoseconds since 1970", ts);
  return value;
}

inline double read_number(const char* name, nb::handle number) {
  if (PyArray_IsScalar(number.ptr(), Long)) return PyArrayScalar_VAL(number.ptr(), Long);
  const double value = PyLong_Check(number.ptr()) ? PyLong_AsDouble(number.ptr()) : PyFloat_AsDouble(number.ptr());
  if (value == -1 && PyErr_Occurred()) reject(name, "a number", number);
  return value;
}

// Returns null unless the value is a NumPy vector in this machine's byte order.
inline PyArrayObject* as_vector(nb::handle value) {
  auto* array = reinterpret_cast<PyArrayObject*>(value.ptr());
  return PyArray_Check(value.ptr()) && PyArray_NDIM(array) == 1 && PyArray_ISNOTSWAPPED(array) ? array : nullptr;
}

// Returns a dict's or a series' values in the order of the names, if it has them all, and anything else as it is.
inline nb::object in_order_of(const std::vector<std::string>& names, nb::handle values) {
  PyObject* given = values.ptr();
  if (PyList_Check(given) || PyArray_Check(given) || !nb::hasattr(values, "keys")) return nb::borrow(values);
  nb::list ordered;
  for (const std::string& name : names) {
    if (!PyMapping_HasKeyString(given, name.c_str())) return nb::borrow(values);
    ordered.append(values[name.c_str()]);
  }
  return std::move(ordered);
}

// Reads a number or NaN for each name into `out`, which has that many. Returns false if `features` is anything else.
inline bool read_features(const std::vector<std::string>& names, nb::handle features, std::vector<double>& out) {
  if (features.is_none() && names.empty()) return true;
  const nb::object converted =
      nb::steal(PyArray_FROMANY(in_order_of(names, features).ptr(), NPY_DOUBLE, 1, 1, NPY_ARRAY_FORCECAST));
  PyArrayObject* array = converted ? as_vector(converted) : nullptr;
  if (!array || size_t(PyArray_DIM(array, 0)) != out.size()) return PyErr_Clear(), false;
  for (size_t i = 0; i < out.size(); ++i) {
    std::memcpy(&out[i], PyArray_GETPTR1(array, i), sizeof(double));
    if (std::isinf(out[i])) return false;
  }
  return true;
}

template <typename Number>
int64_t copy_levels(PyArrayObject* array, double* out) {
  for (int64_t i = 0; i < std::min<int64_t>(PyArray_DIM(array, 0), kLevels); ++i) {
    Number value;
    std::memcpy(&value, PyArray_GETPTR1(array, i), sizeof value);
    out[i] = value;
  }
  return PyArray_DIM(array, 0);
}

// Copies up to ten levels, and returns how many there are.
inline int64_t read_levels(const char* name, nb::handle values, double* out) {
  if (PyArrayObject* array = as_vector(values)) {
    const int type = PyArray_TYPE(array);
    if (type == NPY_DOUBLE) return copy_levels<double>(array, out);
    if (type == NPY_FLOAT) return copy_levels<float>(array, out);
    if (type == NPY_LONG) return copy_levels<long>(array, out);
    if (type == NPY_INT) return copy_levels<int>(array, out);
    if (type == NPY_UINT) return copy_levels<unsigned>(array, out);
  }
  const nb::object converted = nb::steal(PyArray_FROMANY(values.ptr(), NPY_DOUBLE, 1, 1, NPY_ARRAY_FORCECAST));
  if (!converted || !as_vector(converted)) reject(name, "a vector of numbers, best level first", values);
  return copy_levels<double>(as_vector(converted), out);
}

inline void read_side(const char* price_name, nb::handle prices, const char* size_name, nb::handle sizes,
                      SideOf<double>& side) {
  if (read_levels(price_name, prices, side.price) != read_levels(size_name, sizes, side.size)) {
    raise_error(std::string("`") + price_name + "` and `" + size_name + "` differ in length.");
  }
}

// Returns the array for the result: `out` itself, or a new one.
inline nb::object result_vector(nb::handle out, npy_intp length) {
  if (out.is_none()) {
    if (PyObject* array = PyArray_SimpleNew(1, &length, NPY_FLOAT)) return nb::steal(array);
    throw nb::python_error();
  }
  PyArrayObject* array = as_vector(out);
  const bool is_real = array && (PyArray_TYPE(array) == NPY_FLOAT || PyArray_TYPE(array) == NPY_DOUBLE);
  if (!is_real || PyArray_DIM(array, 0) != length || !PyArray_ISWRITEABLE(array)) {
    reject("out", "a writable float32 or float64 NumPy vector with an element for each horizon", out);
  }
  return nb::borrow(out);
}

// Writes every `stride`th of `values` into what `result_vector` gave.
inline void write_vector(nb::handle result, const float* values, int stride) {
  PyArrayObject* array = as_vector(result);
  for (npy_intp i = 0; i < PyArray_DIM(array, 0); ++i, values += stride) {
    const double wide = *values;
    const void* source = PyArray_TYPE(array) == NPY_FLOAT ? static_cast<const void*>(values) : &wide;
    std::memcpy(PyArray_GETPTR1(array, i), source, PyArray_ITEMSIZE(array));
  }
}

}  // namespace leadline
