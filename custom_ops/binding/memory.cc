#include "binding/memory.h"

#include "binding/testing.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/common/memory_utils.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_ext {
namespace {

// Paddle 2.6's `empty` has one pool for all streams, and would hand one stream memory that the
// kernels of another are still using.
class StreamAllocator : public phi::Allocator {
 public:
  StreamAllocator(const phi::Place& place, CUstream_st* stream)
      : place_(place.GetDeviceId()), stream_(reinterpret_cast<phi::StreamId>(stream)) {}

  AllocationPtr Allocate(size_t bytes) override {
    return phi::memory_utils::Alloc(place_, bytes, stream_);
  }

 private:
  phi::GPUPlace place_;
  phi::Stream stream_;
};

}  // namespace

paddle::Tensor Allocate(const Shape& shape, phi::DataType dtype, const phi::Place& place,
                        Device& device) {
  // Paddle 2.6 takes an output without memory for a missing one, so an empty one gets an element.
  const common::DDim dims = common::make_ddim(shape);
  const int64_t count = Max(common::product(dims), 1), bytes = count * phi::SizeOf(dtype);
  // Paddle must make the tensor, as the size of its class depends on how Paddle was built.
  paddle::Tensor tensor = paddle::experimental::empty({device.gpu() ? 1 : count}, dtype, place);
  auto& dense = *static_cast<phi::DenseTensor*>(tensor.impl().get());
  if (device.gpu()) {
    StreamAllocator allocator(place, device.stream());
    dense.clear();
    dense.AllocateFrom(&allocator, dtype, bytes);
  }
  if (testing::poison) device.Fill(tensor.data(), 0xFF, bytes);
  dense.Resize(dims);
  return tensor;
}

}  // namespace paddle_ext
