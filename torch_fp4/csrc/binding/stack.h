// Torch's calling convention: a kernel takes over an array of 64-bit slots, one per argument, and
// writes its results over the first of them.
#pragma once

#include <bit>
#include <memory>
#include <optional>
#include <string_view>

#include "binding/tensor.h"

namespace fp4::binding {

class String {
 public:
  String() = default;  // an optional argument that was left out
  explicit String(StringHandle owned) : handle_(owned) {}

  explicit operator bool() const { return bool(handle_); }

  std::string_view view() const {
    const char* data;
    size_t length;
    check(torch_string_c_str(handle_.get(), &data), "read a string");
    check(torch_string_length(handle_.get(), &length), "read a string");
    return {data, length};
  }

 private:
  struct Delete {
    void operator()(StringHandle handle) const { torch_delete_string(handle); }
  };
  std::unique_ptr<StringOpaque, Delete> handle_;
};

// Hands out the arguments in the schema's order. Take them all before the first check, so that a
// refusal leaks none.
class Stack {
 public:
  explicit Stack(StableIValue* slots) : slots_(slots), next_(slots) {}

  Tensor tensor() { return Tensor(AtenTensorHandle(*next_++)); }
  String string() { return String(StringHandle(*next_++)); }
  int64_t integer() { return int64_t(*next_++); }
  double real() { return std::bit_cast<double>(*next_++); }
  bool boolean() { return uint8_t(*next_++); }

  Tensor optional_tensor() {
    const auto slot = optional();
    return slot ? Tensor(AtenTensorHandle(*slot)) : Tensor();
  }
  String optional_string() {
    const auto slot = optional();
    return slot ? String(StringHandle(*slot)) : String();
  }
  std::optional<double> optional_real() {
    const auto slot = optional();
    return slot ? std::optional(std::bit_cast<double>(*slot)) : std::nullopt;
  }
  std::optional<ScalarType> optional_dtype() {
    const auto slot = optional();
    return slot ? std::optional(scalar_type_from_torch(int32_t(*slot))) : std::nullopt;
  }

  void set_result(size_t index, Tensor result) { slots_[index] = StableIValue(result.release()); }
  void set_optional_result(size_t index, Tensor result) {
    slots_[index] = result ? StableIValue(new StableIValue(StableIValue(result.release()))) : 0;
  }

 private:
  // An optional is null, or points to a slot of its own on the heap.
  std::unique_ptr<StableIValue> optional() {
    return std::unique_ptr<StableIValue>(reinterpret_cast<StableIValue*>(*next_++));
  }

  StableIValue* slots_;
  StableIValue* next_;
};

// Registers a kernel for CPU and CUDA tensors when the library loads. Schemas are in ops.py.
template <void (*kKernel)(Stack)>
struct Registration {
  explicit Registration(const char* name) {
    for (const char* dispatch_key : {"CPU", "CUDA"}) {
      TorchLibraryHandle library;  // never deleted, which would take the kernel away again
      check(aoti_torch_library_init_impl("fp4", dispatch_key, __FILE__, __LINE__, &library),
            "open the fp4 namespace");
      const auto boxed = [](StableIValue* slots, uint64_t, uint64_t) { kKernel(Stack(slots)); };
      check(torch_library_impl(library, name, boxed, kTorchAbi), "register a kernel");
    }
  }
};

}  // namespace fp4::binding
