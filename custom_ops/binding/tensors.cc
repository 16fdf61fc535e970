#include "binding/tensors.h"

#include <algorithm>

#include "op/checks.h"
#include "op/launch.h"
#include "paddle/common/ddim.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/core/tensor_utils.h"

// phi::OneDNNContext::tls().get_cur_paddle_data_layout(). Its header needs oneDNN's, and a Paddle
// that was built without oneDNN lacks the symbols, so they are declared here as weak.
[[gnu::weak]] void* OneDnnThreadState() asm("_ZN3phi25OneDNNContextThreadLocals5fetchEv");
[[gnu::weak]] phi::DataLayout OneDnnProgramLayout(void* state) asm(
    "_ZN3phi25OneDNNContextThreadLocals4Body26get_cur_paddle_data_layoutEv");

namespace paddle_ext {
namespace {

using phi::DataType;

// In the order of Dtype.
constexpr DataType kPaddleTypes[] = {DataType::FLOAT16, DataType::BFLOAT16,  DataType::FLOAT32,
                                     DataType::FLOAT64, DataType::UINT8,     DataType::INT8,
                                     DataType::INT16,   DataType::INT32,     DataType::INT64,
                                     DataType::BOOL,    DataType::COMPLEX64, DataType::COMPLEX128};

}  // namespace

Dtype DtypeNamed(std::string_view name) {
  int type = 0;
  while (type < static_cast<int>(Dtype::kOther) && name != kDtypes[type].name) ++type;
  return static_cast<Dtype>(type);
}

Dtype FromPaddle(DataType dtype) {
  const auto found = std::find(std::begin(kPaddleTypes), std::end(kPaddleTypes), dtype);
  return static_cast<Dtype>(found - kPaddleTypes);  // One past the end is kOther.
}

// Only a bad call has an output of no known dtype. The output gets one, so that a graph can hold
// the op until its kernel says what is wrong.
DataType ToPaddle(Dtype dtype) {
  return dtype == Dtype::kOther ? DataType::FLOAT32 : kPaddleTypes[static_cast<int>(dtype)];
}

bool IsDense(const paddle::Tensor& tensor) {
  if (!tensor.is_dense_tensor()) return false;
  if (tensor.numel() <= 1) return true;
  const common::DDim &sizes = tensor.dims(), &strides = tensor.strides();
  if (strides.size() != sizes.size()) return true;  // Strides were never set.
  int64_t dense_stride = 1;
  for (int axis = sizes.size() - 1; axis >= 0; dense_stride *= sizes[axis--]) {
    if (sizes[axis] != 1 && strides[axis] != dense_stride) return false;
  }
  return true;
}

bool HasOneDnnLayout(const paddle::Tensor& tensor) {
  return tensor.is_dense_tensor() && tensor.layout() == phi::DataLayout::ONEDNN;
}

// `assign` undoes oneDNN's blocking, which `copy_to` does not.
paddle::Tensor ToRowMajor(const paddle::Tensor& tensor) {
  return paddle::experimental::assign(tensor);
}

bool ProgramHasChannelsLast() {
  if (!OneDnnThreadState || !OneDnnProgramLayout) {
    throw std::runtime_error(
        "an input is in oneDNN's layout, and this Paddle does not say how to read it; "
        "turn oneDNN off with Config.disable_onednn()");
  }
  const phi::DataLayout layout = OneDnnProgramLayout(OneDnnThreadState());
  return layout == phi::DataLayout::NHWC || layout == phi::DataLayout::NDHWC;
}

bool OwnsItsMemory(const paddle::Tensor& tensor) {
  if (!tensor.is_dense_tensor()) return false;
  const auto& dense = *static_cast<const phi::DenseTensor*>(tensor.impl().get());
  return phi::DenseTensorUtils::GetHolder(dense).use_count() == 1;
}

void FreeMemory(const paddle::Tensor& tensor) {
  static_cast<phi::DenseTensor*>(tensor.impl().get())->clear();
}

void Describe(const paddle::Tensor& tensor, Arg& arg) {
  if (!IsDense(tensor)) Refuse(arg.name, " is strided, sparse or distributed; it must be dense");
  arg.shape = tensor.shape();
  arg.dtype = FromPaddle(tensor.dtype());
  if (arg.numel() != 0 && !tensor.initialized()) {
    Refuse(arg.name, " has no memory; it must be an initialized tensor");
  }
  arg.data = arg.numel() == 0 ? EmptyData() : const_cast<void*>(tensor.data());
}

}  // namespace paddle_ext
