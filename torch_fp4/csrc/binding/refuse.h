// Error messages. Their text is built only once a check has failed.
#pragma once

#include <sstream>
#include <stdexcept>

#include "binding/tensor.h"
#include "core/formats.h"

namespace fp4::binding {

inline std::ostream& operator<<(std::ostream& stream, Format format) {
  return stream << (format == Format::nvfp4 ? "nvfp4" : "mxfp4");
}

template <class... Parts>
std::string concatenate(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Reaches Python as a ValueError.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(concatenate(parts...));
}

}  // namespace fp4::binding
