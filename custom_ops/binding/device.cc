#include "binding/device.h"

#include "common/testing.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/common/memory_utils.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_ext {

// Paddle 2.6's `empty` has one pool for all streams, and would hand one stream memory that the
// kernels of another are still using. So we name the stream.
phi::Allocator::AllocationPtr PaddleDevice::Allocate(size_t bytes) {
  const phi::Stream stream(reinterpret_cast<phi::StreamId>(stream_));
  AllocationPtr memory = gpu() ? phi::memory_utils::Alloc(phi::GPUPlace(place_), bytes, stream)
                               : phi::memory_utils::Alloc(place_, bytes);
  if (testing::poison) Fill(memory->ptr(), 0xFF, bytes);
  return memory;
}

void* PaddleDevice::Scratch(int64_t bytes) {
  return scratch_.emplace_back(Allocate(Max(bytes, 1)))->ptr();
}

paddle::Tensor PaddleDevice::NewTensor(const Shape& shape, phi::DataType dtype) {
  // Paddle must construct the DenseTensor, because the size of that class depends on how Paddle was
  // built. One without elements costs no allocation, and takes its place from the memory it gets.
  paddle::Tensor tensor = paddle::experimental::empty({0}, dtype, phi::CPUPlace());
  auto& dense = *static_cast<phi::DenseTensor*>(tensor.impl().get());
  dense.clear();
  // Paddle 2.6 takes an output without memory for a missing one, so an empty one gets an element.
  const common::DDim dims = common::make_ddim(shape);
  dense.Resize(common::make_ddim({Max(common::product(dims), 1)}));
  dense.AllocateFrom(this, dtype);
  dense.Resize(dims);
  return tensor;
}

}  // namespace paddle_ext
