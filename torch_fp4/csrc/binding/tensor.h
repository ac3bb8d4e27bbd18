// An owning tensor handle, with the facts that every call needs read once.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <utility>

#include "binding/shim.h"

namespace fp4::binding {

enum class ScalarType : uint8_t {
  uint8,
  float4_e2m1fn_x2,
  // The float types, in one run.
  bfloat16,
  float16,
  float32,
  float8_e4m3fn,
  float8_e8m0fnu,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float64,
  int32,
  // The products take none of the rest; they are here to be named in refusals.
  int8,
  int16,
  int64,
  uint16,
  uint32,
  uint64,
  boolean,
  complex32,
  complex64,
  complex128,
  unknown,
};

ScalarType scalar_type_from_torch(int32_t code);

struct Device {
  int32_t type = 0;
  int32_t index = -1;

  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
  bool operator==(const Device&) const = default;
};

// Sizes or strides, borrowed.
using Dims = std::span<const int64_t>;

inline int64_t count(Dims sizes) {
  int64_t elements = 1;
  for (const int64_t size : sizes) elements *= size;
  return elements;
}

// Sizes held on the stack: the leading ones of some tensor, then new ones.
class Shape {
 public:
  static constexpr size_t kCapacity = 64;  // the most dimensions that torch can copy

  explicit Shape(Dims leading, std::initializer_list<int64_t> trailing = {});

  operator Dims() const { return {sizes_.data(), dim_}; }
  bool operator==(Dims other) const { return std::ranges::equal(Dims(*this), other); }

 private:
  std::array<int64_t, kCapacity> sizes_;
  size_t dim_;
};

class Tensor {
 public:
  Tensor() = default;  // an optional argument that was left out
  explicit Tensor(AtenTensorHandle owned);
  Tensor(Tensor&& other) noexcept : handle_(other.release()), facts_(other.facts_) {}
  Tensor& operator=(Tensor other) noexcept {
    std::swap(handle_, other.handle_);
    facts_ = other.facts_;
    return *this;
  }
  ~Tensor() {
    if (handle_) aoti_torch_delete_tensor_object(handle_);
  }

  static Tensor empty(Dims sizes, ScalarType dtype, Device device);

  explicit operator bool() const { return handle_ != nullptr; }
  AtenTensorHandle release() { return std::exchange(handle_, nullptr); }

  // A second owner of the tensor, for the dispatcher, which takes over the handles it is given.
  AtenTensorHandle new_handle() const;

  ScalarType dtype() const { return facts_.dtype; }
  Device device() const { return facts_.device; }
  size_t dim() const { return facts_.sizes.size(); }
  Dims sizes() const { return facts_.sizes; }
  Dims strides() const { return facts_.strides; }
  int64_t numel() const { return count(sizes()); }
  int64_t element_bytes() const { return facts_.element_bytes; }
  bool is_contiguous() const;

  // A tensor of at least one dimension, seen as rows.
  Dims leading_sizes() const { return sizes().first(dim() - 1); }
  int64_t columns() const { return sizes().back(); }

  const uint8_t* data() const;
  uint8_t* mutable_data() const;

  // Broadcasts and converts, as torch's copy_ does.
  void copy_from(const Tensor& source) const;
  // The same one-byte elements as uint8: torch cannot copy every narrow dtype on every device.
  Tensor view_as_bytes() const;

 private:
  AtenTensorHandle handle_ = nullptr;
  struct {
    Dims sizes, strides;
    Device device;
    ScalarType dtype = ScalarType::unknown;
    int64_t element_bytes = 0;
  } facts_;
};

// Each prints as Python does, so that the native and the fake kernels refuse in the same words.
std::ostream& operator<<(std::ostream& stream, ScalarType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, Dims sizes);

}  // namespace fp4::binding
