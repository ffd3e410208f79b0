// Reading the live call's arguments straight from NumPy's structures.
//
// nanobind's arrays and the buffer protocol both allocate for each array, and together cost a microsecond a call.
#pragma once

#include <Python.h>

#include <algorithm>
#include <cstring>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include "arrays.hpp"
#include "data/levels.hpp"

namespace leadline {

// The caller's mistake. It reaches Python as a LeadlineError.
struct Mistake : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] inline void refuse(const char* name, const char* wanted, nb::handle given) {
  PyErr_Clear();
  throw Mistake(std::string("`") + name + "` must be " + wanted + ", not " + nb::repr(given).c_str() + ".");
}

inline int64_t read_time(nb::handle ts) {
  if (PyArray_IsScalar(ts.ptr(), Long)) return PyArrayScalar_VAL(ts.ptr(), Long);
  const int64_t value = PyLong_AsLongLong(ts.ptr());
  if (value == -1 && PyErr_Occurred()) refuse("ts", "a whole number of nanoseconds since 1970", ts);
  return value;
}

inline double read_number(const char* name, nb::handle number) {
  if (PyArray_IsScalar(number.ptr(), Long)) return PyArrayScalar_VAL(number.ptr(), Long);
  const double value = PyLong_Check(number.ptr()) ? PyLong_AsDouble(number.ptr()) : PyFloat_AsDouble(number.ptr());
  if (value == -1 && PyErr_Occurred()) refuse(name, "a number", number);
  return value;
}

// Null unless it is a NumPy vector in this machine's byte order.
inline PyArrayObject* as_vector(nb::handle value) {
  auto* array = reinterpret_cast<PyArrayObject*>(value.ptr());
  return PyArray_Check(value.ptr()) && PyArray_NDIM(array) == 1 && PyArray_ISNOTSWAPPED(array) ? array : nullptr;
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

// Copies up to ten levels, and returns how many were given.
inline int64_t read_levels(const char* name, nb::handle values, double* out) {
  if (PyArrayObject* array = as_vector(values)) {
    switch (PyArray_TYPE(array)) {
      case NPY_DOUBLE:
        return copy_levels<double>(array, out);
      case NPY_FLOAT:
        return copy_levels<float>(array, out);
      case NPY_LONG:
        return copy_levels<long>(array, out);
      case NPY_INT:
        return copy_levels<int>(array, out);
      case NPY_UINT:
        return copy_levels<unsigned>(array, out);
    }
  }
  const nb::object converted = nb::steal(PyArray_FROMANY(values.ptr(), NPY_DOUBLE, 1, 1, NPY_ARRAY_FORCECAST));
  if (!converted || !as_vector(converted)) refuse(name, "a vector of numbers, best level first", values);
  return copy_levels<double>(as_vector(converted), out);
}

inline void read_side(const char* price_name, nb::handle prices, const char* size_name, nb::handle sizes,
                      SideOf<double>& side) {
  if (read_levels(price_name, prices, side.price) != read_levels(size_name, sizes, side.size)) {
    throw Mistake(std::string("`") + price_name + "` and `" + size_name + "` differ in length.");
  }
}

// The array to return: `out` itself, or a new one.
inline nb::object result_vector(nb::handle out, npy_intp length) {
  if (out.is_none()) {
    if (PyObject* fresh = PyArray_SimpleNew(1, &length, NPY_FLOAT)) return nb::steal(fresh);
    throw nb::python_error();
  }
  PyArrayObject* array = as_vector(out);
  const bool is_real = array && (PyArray_TYPE(array) == NPY_FLOAT || PyArray_TYPE(array) == NPY_DOUBLE);
  if (!is_real || PyArray_DIM(array, 0) != length || !PyArray_ISWRITEABLE(array)) {
    refuse("out", "a writable float32 or float64 NumPy vector with a place for each horizon", out);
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
