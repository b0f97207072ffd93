// What a kernel is: a plain struct of arguments with `plan` and `run`.
//
// Python packs the arguments field by field (see program.py and native/), so every field is 8 bytes wide. It also
// checks every shape: kernels trust what they are given.
#pragma once

#include <algorithm>
#include <cstdint>

namespace litcache {

using Int = int64_t;

enum class DType : Int { f32, bf16, f16, i64, u8 };

// Rows of adjacent elements, `stride` elements apart. An absent operand has no data.
struct Matrix {
  void* data;
  Int rows, cols, stride;
  DType dtype;

  template <class T = float>
  T* row(Int index) const {
    return static_cast<T*>(data) + index * stride;
  }
  Int row_bytes() const {
    return stride * (dtype == DType::f32 ? 4 : dtype == DType::i64 ? 8 : dtype == DType::u8 ? 1 : 2);
  }
  Matrix row_range(Int first, Int count) const {
    return {static_cast<char*>(data) + first * row_bytes(), count, cols, stride, dtype};
  }
  explicit operator bool() const { return data != nullptr; }
};

// Tasks are independent, and each may use `scratch` floats of its thread's own.
struct Plan {
  Int tasks, scratch = 0;
  // Weights that the tasks read in their order, each an equal share, if memory is what they wait for.
  const void* streamed = nullptr;
  Int streamed_bytes = 0;
};

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

// Shares out the rows of a cheap operator, in tasks large enough to repay handing them to another thread.
struct RowTasks {
  Int rows, per_task;

  explicit RowTasks(const Matrix& m) : rows(m.rows), per_task(ceil_div(8192, m.cols)) {}
  Int count() const { return ceil_div(rows, per_task); }
  Int begin(Int task) const { return task * per_task; }
  Int end(Int task) const { return std::min(rows, begin(task + 1)); }
};

}  // namespace litcache
