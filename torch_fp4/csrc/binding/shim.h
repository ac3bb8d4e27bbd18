// The part of torch's stable C interface that the binding uses, as of torch 2.11. Declaring it here
// lets the library build without torch; a test compiles this file together with torch's header.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

struct AtenTensorOpaque;
struct DeviceGuardOpaque;
struct StringOpaque;
class TorchLibraryOpaque;

using AtenTensorHandle = AtenTensorOpaque*;
using DeviceGuardHandle = DeviceGuardOpaque*;
using StringHandle = StringOpaque*;
using TorchLibraryHandle = TorchLibraryOpaque*;
using AOTITorchError = int32_t;  // zero on success
using StableIValue = uint64_t;   // one argument or result of a kernel

// Operators.
AOTITorchError aoti_torch_library_init_impl(const char* space, const char* dispatch_key,
                                            const char* file, uint32_t line, TorchLibraryHandle*);
AOTITorchError torch_library_impl(TorchLibraryHandle, const char* name,
                                  void (*kernel)(StableIValue*, uint64_t, uint64_t), uint64_t abi);
AOTITorchError torch_call_dispatcher(const char* name, const char* overload, StableIValue* stack,
                                     uint64_t abi);

// Strings.
AOTITorchError torch_string_c_str(StringHandle, const char**);
AOTITorchError torch_string_length(StringHandle, size_t*);
AOTITorchError torch_delete_string(StringHandle);

// Tensors.
AOTITorchError aoti_torch_get_dim(AtenTensorHandle, int64_t*);
AOTITorchError aoti_torch_get_sizes(AtenTensorHandle, int64_t**);
AOTITorchError aoti_torch_get_strides(AtenTensorHandle, int64_t**);
AOTITorchError aoti_torch_get_dtype(AtenTensorHandle, int32_t*);
AOTITorchError aoti_torch_get_device_type(AtenTensorHandle, int32_t*);
AOTITorchError aoti_torch_get_device_index(AtenTensorHandle, int32_t*);
AOTITorchError aoti_torch_is_contiguous(AtenTensorHandle, bool*);
AOTITorchError torch_get_const_data_ptr(AtenTensorHandle, const void**);
AOTITorchError torch_get_mutable_data_ptr(AtenTensorHandle, void**);
AOTITorchError aoti_torch_empty_strided(int64_t dim, const int64_t* sizes, const int64_t* strides,
                                        int32_t dtype, int32_t device_type, int32_t device_index,
                                        AtenTensorHandle*);
AOTITorchError aoti_torch_create_tensor_from_blob(void* data, int64_t dim, const int64_t* sizes,
                                                  const int64_t* strides, int64_t offset,
                                                  int32_t dtype, int32_t device_type,
                                                  int32_t device_index, AtenTensorHandle*);
AOTITorchError aoti_torch_copy_(AtenTensorHandle to, AtenTensorHandle from, int32_t non_blocking);
AOTITorchError aoti_torch_new_tensor_handle(AtenTensorHandle, AtenTensorHandle*);
AOTITorchError aoti_torch_delete_tensor_object(AtenTensorHandle);

// The numbers behind torch's enumerations are not part of the interface.
int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_device_type_cuda();
int32_t aoti_torch_dtype_bfloat16();
int32_t aoti_torch_dtype_float16();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_float64();
int32_t aoti_torch_dtype_float8_e4m3fn();
int32_t aoti_torch_dtype_float8_e4m3fnuz();
int32_t aoti_torch_dtype_float8_e5m2();
int32_t aoti_torch_dtype_float8_e5m2fnuz();
int32_t torch_dtype_float8_e8m0fnu();
int32_t torch_dtype_float4_e2m1fn_x2();
int32_t aoti_torch_dtype_uint8();
int32_t aoti_torch_dtype_uint16();
int32_t aoti_torch_dtype_uint32();
int32_t aoti_torch_dtype_uint64();
int32_t aoti_torch_dtype_int8();
int32_t aoti_torch_dtype_int16();
int32_t aoti_torch_dtype_int32();
int32_t aoti_torch_dtype_int64();
int32_t aoti_torch_dtype_bool();
int32_t aoti_torch_dtype_complex32();
int32_t aoti_torch_dtype_complex64();
int32_t aoti_torch_dtype_complex128();
size_t aoti_torch_dtype_element_size(int32_t dtype);

// Threads, devices and streams.
AOTITorchError torch_get_num_threads(uint32_t*);
AOTITorchError torch_parallel_for(int64_t begin, int64_t end, int64_t grain,
                                  void (*body)(int64_t, int64_t, void*), void* state);
AOTITorchError aoti_torch_create_device_guard(int32_t device_index, DeviceGuardHandle*);
AOTITorchError aoti_torch_delete_device_guard(DeviceGuardHandle);

// Weak, and so null where torch lacks them: the first in CPU builds, the second before 2.13.
__attribute__((weak)) AOTITorchError aoti_torch_get_current_cuda_stream(int32_t device, void**);
__attribute__((weak)) const char* torch_exception_get_what_without_backtrace();

}  // extern "C"

namespace fp4::binding {

constexpr uint64_t kTorchAbi = uint64_t(2) << 56 | uint64_t(11) << 48;

[[noreturn]] void throw_torch_error(const char* action);

// `action` completes "torch could not ...".
inline void check(AOTITorchError status, const char* action) {
  if (status != 0) throw_torch_error(action);
}

}  // namespace fp4::binding
