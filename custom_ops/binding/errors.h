// Turns our exceptions into Paddle's, which reach Python as ValueError, MemoryError and
// RuntimeError. Any other kind that got as far as Paddle's eager mode would end the process.
#pragma once

#include <stdexcept>

#include "op/op.h"
#include "paddle/phi/core/enforce.h"

// EnforceNotMet is in the first from Paddle 3 on, and in the second before.
namespace common::enforce {}
namespace phi::enforce {}

namespace paddle_ext {

template <typename Body>
auto WithPaddleErrors(const Op& op, Body body) {
  using namespace common::enforce;
  using namespace phi::enforce;
  try {
    return body();
  } catch (const std::invalid_argument& error) {
    PADDLE_THROW(phi::errors::InvalidArgument("%s: %s", op.name, error.what()));
  } catch (const EnforceNotMet&) {
    throw;
  } catch (const std::bad_alloc& error) {
    PADDLE_THROW(phi::errors::ResourceExhausted("%s: %s", op.name, error.what()));
  } catch (const std::exception& error) {
    PADDLE_THROW(phi::errors::PreconditionNotMet("%s: %s", op.name, error.what()));
  }
}

}  // namespace paddle_ext
