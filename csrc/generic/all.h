// Every kernel, written once over the primitives of the file that includes this one:
//
//   kLanes, kStripVectors     floats in a vector; vectors across the matmul's register block
//   F, I, U, H                vectors of kLanes float, int32, uint32 and uint16
//   multiply_add(a, b, c)     a * b + c, fused or not. Encoding must not use it.
//   widen(H), narrow(U)       16 to 32 bits and back, for values that fit
//   from_half(H), to_half(F)  fp16, rounding to nearest even
//   load_int8(p)              signed bytes as int32
//   load_high<Bits>(p)        packed codes, each in the top bits of its lane, with anything below
//   load_nibbles(p)           packed 4-bit codes, each in the low bits of its lane, with anything above
//   lookup(table, index)      table[index & 15]
//   largest(I)                the greatest lane
//   transpose(F[kLanes])
//   kRun, Bytes               a vector of 16 or 32 bytes
//   repeat_sixteen(p)         16 bytes, in each half of those
//   pick_bytes(table, index)  table[index] within each 16 bytes, for indices below 16
//
// Loads read exactly the bytes that hold their kLanes codes. The kernels in x86/ need a few more primitives.

#include "vectors.h"
// Each of these needs the ones above it.
#include "scales.h"
#include "blocks.h"
#include "decode.h"
#include "floats.h"
#include "encode.h"
#include "dot.h"
#include "masks.h"
#include "gemm.h"
#include "gaussian.h"
#include "parts.h"
