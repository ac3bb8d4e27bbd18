#include "binding/tensor.h"

#include <optional>
#include <sstream>
#include <stdexcept>

#include "binding/refuse.h"

namespace fp4::binding {
namespace {

struct TorchDtype {
  int32_t code;
  const char* name;
};

// In the order of ScalarType.
const TorchDtype kTorchDtypes[] = {
    {aoti_torch_dtype_uint8(), "uint8"},
    {torch_dtype_float4_e2m1fn_x2(), "float4_e2m1fn_x2"},
    {aoti_torch_dtype_bfloat16(), "bfloat16"},
    {aoti_torch_dtype_float16(), "float16"},
    {aoti_torch_dtype_float32(), "float32"},
    {aoti_torch_dtype_float8_e4m3fn(), "float8_e4m3fn"},
    {torch_dtype_float8_e8m0fnu(), "float8_e8m0fnu"},
    {aoti_torch_dtype_float8_e4m3fnuz(), "float8_e4m3fnuz"},
    {aoti_torch_dtype_float8_e5m2(), "float8_e5m2"},
    {aoti_torch_dtype_float8_e5m2fnuz(), "float8_e5m2fnuz"},
    {aoti_torch_dtype_float64(), "float64"},
    {aoti_torch_dtype_int32(), "int32"},
    {aoti_torch_dtype_int8(), "int8"},
    {aoti_torch_dtype_int16(), "int16"},
    {aoti_torch_dtype_int64(), "int64"},
    {aoti_torch_dtype_uint16(), "uint16"},
    {aoti_torch_dtype_uint32(), "uint32"},
    {aoti_torch_dtype_uint64(), "uint64"},
    {aoti_torch_dtype_bool(), "bool"},
    {aoti_torch_dtype_complex32(), "complex32"},
    {aoti_torch_dtype_complex64(), "complex64"},
    {aoti_torch_dtype_complex128(), "complex128"},
};
static_assert(std::size(kTorchDtypes) == size_t(ScalarType::unknown));

int32_t to_torch(ScalarType dtype) { return kTorchDtypes[size_t(dtype)].code; }

template <class Value>
Value read(AOTITorchError (*getter)(AtenTensorHandle, Value*), AtenTensorHandle handle) {
  Value value;
  check(getter(handle, &value), "read a tensor");
  return value;
}

// Sharding and offloading free a tensor's storage and keep its shape.
template <class Void>
Void* present(Void* data, Dims sizes) {
  if (!data && count(sizes) != 0)
    refuse("tensors must have memory, got one of shape ", sizes, " whose storage was freed");
  return data;
}

}  // namespace

// The C interface turns torch's exceptions into a status, which loses torch.OutOfMemoryError and,
// before torch 2.13, its message too. So a failed allocation is tried once more through this C++
// function, `resize_`, whose exception reaches the caller as it is. The name spells the signature,
// so in a torch that has changed it the weak symbol is null.
struct IntArrayRef {
  const int64_t* data;
  size_t size;
};
extern "C" __attribute__((weak)) void
resize_or_throw(AtenTensorHandle, IntArrayRef sizes, std::optional<int8_t> memory_format) asm(
    "_ZN2at4_ops7resize_4callERKNS_6TensorEN3c108ArrayRefINS5_6SymIntEEESt8optionalINS5_"
    "12MemoryFormatEE");

void throw_torch_error(const char* action) {
  const char* reason = torch_exception_get_what_without_backtrace
                           ? torch_exception_get_what_without_backtrace()
                           : "its reason is on standard error";
  throw std::runtime_error(concatenate("torch could not ", action, ": ", reason));
}

ScalarType scalar_type_from_torch(int32_t code) {
  return ScalarType(std::ranges::find(kTorchDtypes, code, &TorchDtype::code) - kTorchDtypes);
}

Shape::Shape(Dims leading, std::initializer_list<int64_t> trailing)
    : dim_(leading.size() + trailing.size()) {
  if (dim_ > kCapacity) refuse("tensors must have at most ", kCapacity, " dimensions, got ", dim_);
  std::ranges::copy(trailing, std::ranges::copy(leading, sizes_.begin()).out);
}

Tensor::Tensor(AtenTensorHandle owned) : Tensor() {  // delegating: a throw still frees the handle
  handle_ = owned;
  const size_t dim = read(aoti_torch_get_dim, handle_);
  const int32_t dtype = read(aoti_torch_get_dtype, handle_);
  facts_.sizes = {read(aoti_torch_get_sizes, handle_), dim};
  facts_.strides = {read(aoti_torch_get_strides, handle_), dim};
  facts_.device.type = read(aoti_torch_get_device_type, handle_);
  if (!facts_.device.is_cpu()) facts_.device.index = read(aoti_torch_get_device_index, handle_);
  facts_.dtype = scalar_type_from_torch(dtype);
  facts_.element_bytes = aoti_torch_dtype_element_size(dtype);
}

Tensor Tensor::empty(Dims sizes, ScalarType dtype, Device device) {
  std::array<int64_t, Shape::kCapacity> strides;
  int64_t stride = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    strides.at(d) = stride;
    stride *= std::max<int64_t>(sizes[d], 1);
  }
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), to_torch(dtype),
                               device.type, device.index, &handle) == 0)
    return Tensor(handle);
  if (!resize_or_throw || std::ranges::count(sizes, 0))
    throw_torch_error(concatenate("allocate ", dtype, " ", sizes, " on ", device).c_str());
  Tensor grown = empty(Shape({}, {0}), dtype, device);
  resize_or_throw(grown.handle_, {sizes.data(), sizes.size()}, std::nullopt);
  return Tensor(grown.release());
}

AtenTensorHandle Tensor::new_handle() const { return read(aoti_torch_new_tensor_handle, handle_); }

bool Tensor::is_contiguous() const { return read(aoti_torch_is_contiguous, handle_); }

const uint8_t* Tensor::data() const {
  return static_cast<const uint8_t*>(present(read(torch_get_const_data_ptr, handle_), sizes()));
}

uint8_t* Tensor::mutable_data() const {
  return static_cast<uint8_t*>(present(read(torch_get_mutable_data_ptr, handle_), sizes()));
}

void Tensor::copy_from(const Tensor& source) const {
  check(aoti_torch_copy_(handle_, source.handle_, /*non_blocking=*/0), "copy a tensor");
}

Tensor Tensor::view_as_bytes() const {
  StableIValue stack[] = {StableIValue(new_handle()), StableIValue(to_torch(ScalarType::uint8))};
  check(torch_call_dispatcher("aten::view", "dtype", stack, kTorchAbi), "view a tensor as bytes");
  return Tensor(AtenTensorHandle(stack[0]));
}

std::ostream& operator<<(std::ostream& stream, ScalarType dtype) {
  if (dtype == ScalarType::unknown) return stream << "another dtype";
  return stream << kTorchDtypes[size_t(dtype)].name;
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  if (device.is_cpu()) return stream << "cpu";
  if (device.type == aoti_torch_device_type_cuda()) return stream << "cuda:" << device.index;
  return stream << "another device";
}

std::ostream& operator<<(std::ostream& stream, Dims sizes) {
  stream << '[';
  for (size_t d = 0; d < sizes.size(); ++d) stream << (d ? ", " : "") << sizes[d];
  return stream << ']';
}

}  // namespace fp4::binding
