#include "cpu/tables.h"

namespace fp4::cpu {

const Tables kTables = [] {
  Tables tables;
  for (int byte = 0; byte < 256; ++byte) {
    tables.code_pairs[byte][0] = decode_e2m1(byte & 15);
    tables.code_pairs[byte][1] = decode_e2m1(byte >> 4);
    tables.weight_scales[int(Format::nvfp4)][byte] = decode_e4m3(uint8_t(byte));
    tables.weight_scales[int(Format::mxfp4)][byte] = byte ? decode_e8m0(uint8_t(byte)) : 0.0f;
  }
  return tables;
}();

}  // namespace fp4::cpu
