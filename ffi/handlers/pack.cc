#include <algorithm>
#include <cstring>

#include "ffi/handlers/call.h"
#include "ffi/handlers/handlers.h"

namespace jax_ext {
namespace {

// Stands in for the driver: the descriptor holds the address and the fields as they arrived.
void EncodeReadably(const TensorMapFields& fields, void* address, void* descriptor) {
  struct Readable {
    void* address;
    uint64_t dims[kMaxTensorRank], byte_strides[kMaxTensorRank - 1];
    uint16_t box[kMaxTensorRank], element_strides[kMaxTensorRank];
    uint16_t data_type, rank, interleave, swizzle, l2_promotion, fill;
    int16_t is_im2col, lower[kMaxTensorRank - 2], upper[kMaxTensorRank - 2];
  } readable{};
  static_assert(sizeof readable <= kTensorMapBytes);
  readable.address = address;
  std::ranges::copy(fields.dims, readable.dims);
  std::ranges::copy(fields.byte_strides, readable.byte_strides);
  std::ranges::copy(fields.box, readable.box);
  std::ranges::copy(fields.element_strides, readable.element_strides);
  readable.data_type = fields.data_type;
  readable.rank = fields.rank;
  readable.interleave = fields.interleave;
  readable.swizzle = fields.swizzle;
  readable.l2_promotion = fields.l2_promotion;
  readable.fill = fields.fill;
  if (fields.im2col) {
    readable.is_im2col = true;
    std::ranges::copy(fields.im2col->lower, readable.lower);
    std::ranges::copy(fields.im2col->upper, readable.upper);
  }
  std::memcpy(descriptor, &readable, sizeof readable);
}

// The last result gets one row a parameter, padded with zeros.
void Pack(const Call& call) {
  PackedParameters parameters(call.site.kernel.parameters, call.Addresses(), EncodeReadably,
                              nullptr);
  auto rows = call.results.get<ffi::BufferR2<ffi::U8>>(call.results.size() - 1);
  if (rows.has_error()) Fail("the last result: ", rows.error().message());
  auto shape = (*rows)->dimensions();
  if (size_t(shape[0]) != parameters.count()) Fail("the last result needs one row a parameter");
  std::memset((*rows)->typed_data(), 0, (*rows)->size_bytes());
  for (size_t i = 0; i < parameters.count(); ++i) {
    if (parameters[i].size() > size_t(shape[1])) Fail("parameter ", i, " is wider than a row");
    std::memcpy((*rows)->typed_data() + i * shape[1], parameters[i].data(), parameters[i].size());
  }
}

using CpuState = State<struct Cpu>;

auto BindPack() { return BindCall<ffi::ExecutionStage::kExecute, CpuState>(); }

}  // namespace

StateType PackStateType() { return {&CpuState::id, &CpuState::info}; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtPackInstantiate, Instantiate<CpuState>, BindArguments());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtPackExecute, Handle<Pack>, BindPack());

}  // namespace jax_ext
