// Tells Python how the library was built, as JSON written by tools/build.py.

extern "C" __attribute__((visibility("default"))) const char* torch_fp4_build_info() {
  return FP4_BUILD_INFO;
}
